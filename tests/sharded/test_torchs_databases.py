"""torch's own samples for each operator and module, on sharded tensors against one process.

The tests take a seeded part. To try them all, on 3 ranks:

    python tests/sharded/test_torchs_databases.py
"""

import copy
import random
import sys
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

import seqweave as sw
from seqweave import launch
from seqweave.sharded import SequenceGroup, runs
from seqweave.sharded.runs import EVERY
from seqweave.sharded.tensor import Cut, cut_as

pytest.importorskip("expecttest")  # which the databases import

_REFUSALS = "seqweave cannot follow"
# Their values are not defined.
_UNDEFINED = "empty", "empty_like", "new_empty", "new_empty_strided", "empty_strided"


def _cuts(x, ranks, pick):
    """One for each dimension."""
    for dim, length in enumerate(x.shape):
        options = [((length, ranks.size - 1),)] if length else []
        if length >= ranks.size:
            options += [runs.even(length, ranks.size)] * 3
        if length > ranks.size:
            options += [((1, EVERY), *runs.even(length - 1, ranks.size))]
            options += [tuple((1, (row + 1) % ranks.size) for row in range(min(length, 16)))]
        options = [held for held in options if runs.total(held) == length]
        if options:
            yield Cut(dim, pick.choice(options), ranks)


def _is_dense(x):
    return torch.is_tensor(x) and x.layout == torch.strided and not x.is_quantized


def _outcome(run, given, cut, weights=()):
    """The results and the arguments as `run` left them, and the gradients."""
    leaves, is_first = [], True

    def fresh(x):
        nonlocal is_first
        if not _is_dense(x):
            return x
        leaves.append(x.detach().clone().requires_grad_(x.requires_grad))
        fits = cut and x.dim() > cut.dim and x.shape[cut.dim] == runs.total(cut.runs)
        is_cut, is_first = fits and (is_first or len(leaves) % 3), False
        return cut_as(leaves[-1], cut) if is_cut else leaves[-1].clone()

    args, kwargs = tree_map(fresh, given)
    torch.manual_seed(0)
    results = [sw.whole(x) for x in tree_leaves((run(*args, **kwargs), args))]
    generator = torch.Generator().manual_seed(1)
    losses = [
        (x * torch.randn(x.shape, generator=generator)).sum().real
        for x in results
        if _is_dense(x) and x.requires_grad
    ]
    wanted = [x for x in (*leaves, *weights) if x.requires_grad]
    found = torch.autograd.grad(sum(losses), wanted, allow_unused=True) if losses else ()
    pairs = zip(wanted, found, strict=False)
    return results, [torch.zeros_like(x) if g is None else sw.whole(g).to_dense() for x, g in pairs]


def _verdicts(group, make, given, pick):
    """`make()` gives the function to run, and its weights."""
    try:
        run, weights = make()
        expected = _outcome(run, given, None, weights)
    except Exception:  # One process cannot do it either, such as an in-place form's backward.
        return
    first = next(filter(_is_dense, tree_leaves(given)), None)
    for cut in () if first is None else _cuts(first, SequenceGroup(group, False, {}), pick):
        try:
            with sw.fail_together(group):
                for _ in range(2):  # The second follows recipes.
                    run, weights = make()
                    results, gradients = _outcome(run, given, cut, weights)
                means = [sw.all_reduce(x, group) / group.size() for x in gradients]
                _assert_equal((results, means), expected)
            yield "exact", ""
        except Exception as error:
            kind = "WRONG" if "AssertionError" in repr(error) else "CRASHED"
            shapes = tree_map(lambda x: tuple(x.shape) if torch.is_tensor(x) else x, given)
            detail = f"{shapes} cut as {cut[:2]}: {error!r}"[:500]
            yield "refused" if _REFUSALS in str(error) else kind, detail


def _assert_equal(got, expected):
    dtypes = {x.dtype for x in tree_leaves(expected) if torch.is_tensor(x)}
    is_narrow = any(x.is_floating_point and x.itemsize < 8 for x in dtypes) or torch.chalf in dtypes
    tolerance = 2e-2 if is_narrow else 1e-6
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if torch.is_tensor(b):
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            assert a == b or a != a, (a, b)


def _some(samples, count, pick):
    samples = list(islice(samples, 200))
    return pick.sample(samples, min(count, len(samples)))


def _draws_by_rank(name, sample):
    """A split draws other masks, which the tests of dropout cover."""
    rate = sample.args[9] if "multi_head" in name else sample.kwargs.get("dropout_p")
    return name.endswith("dropout") or rate


def _operator_cases(op, count, pick):
    dtypes = op.supported_dtypes("cpu")
    dtype = next((x for x in (torch.float64, torch.complex128, torch.int64) if x in dtypes), None)
    if dtype is None or op.name in _UNDEFINED:
        return
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in _some(op.sample_inputs("cpu", dtype, requires_grad=has_gradient), count, pick):
        # These read storage outside their input, which a copy does not have.
        if op.variant_test_name == "partial_views" or _draws_by_rank(op.name, sample):
            continue
        given = (sample.input, *sample.args), sample.kwargs
        for form in op.op, op.inplace_variant, op.operator_variant:
            if form is not None:
                yield (lambda form=form: (form, ())), given


def _module_cases(info, count, pick):
    for training in False, True:
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
        )
        for sample in _some(samples, count, pick):
            made, called = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).double().train(training)
            for part in module.modules():
                if type(part) is torch.nn.Dropout:
                    part.p = 0.0
                elif isinstance(part, torch.nn.MultiheadAttention):
                    part.dropout = 0.0
            if called is not None:
                yield partial(_copy_of, module), (called.args, called.kwargs)


def _copy_of(module):
    twin = copy.deepcopy(module)
    return (lambda *args, **kwargs: (twin(*args, **kwargs), *twin.buffers())), [*twin.parameters()]


def examine(group, share, count, seed, only=""):
    """Counts of the verdicts, and each entry's first that is not "exact"."""
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    entries = [(x.full_name, partial(_operator_cases, x)) for x in op_db]
    entries += [(x.name, partial(_module_cases, x)) for x in module_db]
    chosen = random.Random(seed).sample(entries, round(share * len(entries)))
    counts, details = Counter(), {}
    for name, cases in sorted(chosen, key=lambda entry: entry[0]):
        pick = random.Random(f"{seed} {name}")
        torch.manual_seed(seed)
        for make, given in list(cases(count, pick)) if only in name else ():
            for verdict, detail in _verdicts(group, make, given, pick):
                counts[verdict] += 1
                counts["of modules"] += name.startswith("nn.") and "functional" not in name
                if verdict != "exact":
                    details.setdefault((verdict, name), detail)
    dist.barrier(group)
    return counts, details


def test_a_seeded_part_is_exact_or_refused(throwaway_ranks):
    """The databases' import changes torch's settings, so the ranks are not used again."""
    for counts, details in throwaway_ranks(2).run(examine, 0.2, 1, 0, timeout=400):
        assert {key: text for key, text in details.items() if key[0] != "refused"} == {}
        assert counts["exact"] > 250 and counts["of modules"] > 20


def _on_rank(group, device, *args):
    return examine(group, *args)


if __name__ == "__main__":
    count, seed, only = [*sys.argv[1:], *["4", "0", ""][len(sys.argv) - 1 :]]
    ranks = launch.Ranks(3, threads=1, group_timeout=60)
    counts, details = ranks.run(_on_rank, 1, int(count), int(seed), only, timeout=3600)[0]
    ranks.close()
    for key, detail in sorted(details.items()):
        print(*key, detail)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] + counts["CRASHED"]))
