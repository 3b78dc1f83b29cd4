"""`benchmarks.longest` with cuDNN's stand-in."""

from benchmarks import longest
from stand_in_gpu import install

if __name__ == "__main__":
    install()
    longest.main()
