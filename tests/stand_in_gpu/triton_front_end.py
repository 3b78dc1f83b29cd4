"""Stops Triton's compiler once it has checked a kernel. The tests need hundreds of variants."""

# What the launcher reads of the stages that are left out.
_NO_RESOURCES = {
    "shared": 0,
    "global_scratch_size": 0,
    "global_scratch_align": 1,
    "profile_scratch_size": 0,
    "profile_scratch_align": 1,
}


def _no_binary(module, metadata):
    metadata.update(_NO_RESOURCES, name=module.get_entry_func_name())
    return b""


def _cut_stages(backend=None, stages=None, *_):
    if stages is None:  # Triton asks what to add to its cache's key.
        return __name__, __name__
    stages.clear()
    stages.update(ttir=lambda module, metadata: module, cubin=_no_binary)


def skip_code_generation():
    from triton import knobs

    knobs.runtime.add_stages_inspection_hook = _cut_stages
