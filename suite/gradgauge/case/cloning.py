"""Copies of tensors that keep what a compiler can see: strides, shared memory and being no leaf."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects.pytree import addresses, is_inexact

Convert = Callable[[Tensor], Tensor]

_ALIGNMENT = 16


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is nothing but strided memory. Ops on a ZeroTensor show a mode meta tensors."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def is_alike(first: Tensor, second: Tensor) -> bool:
    same_form = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
    return is_ordinary(first) and is_ordinary(second) and same_form


def are_equal(first: Tensor, second: Tensor) -> bool:
    """For tensors that are alike. Where it can, it compares whole words, which is several times as fast."""
    rows = [x.detach().view(-1) for x in (first, second) if x.is_contiguous()]
    if len(rows) == 2 and all(
        x.stride() == (1,) and (x.nbytes | int(x.storage_offset()) * x.itemsize) % 8 == 0 for x in rows
    ):
        first, second = (x.view(torch.int64) for x in rows)
    return torch.equal(first, second)


def is_writable(tensor: Tensor) -> bool:
    """Whether each element can be moved a little, in place."""
    return is_inexact(tensor) and is_ordinary(tensor) and 0 not in tensor.stride()


@dataclass
class _Block:
    """A stretch of addresses, and the tensors of one dtype that overlap in it."""

    start: int
    stop: int
    members: list[Tensor]


def _blocks(tensors: Iterable[Tensor]) -> Iterable[_Block]:
    by_kind: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if is_ordinary(tensor) and tensor.numel():
            by_kind[tensor.device, tensor.dtype, tensor.data_ptr() % tensor.itemsize].append(tensor)
    for alike in by_kind.values():
        blocks: list[_Block] = []
        for tensor in sorted(alike, key=Tensor.data_ptr):
            start, stop = addresses(tensor)
            if blocks and start < blocks[-1].stop:
                blocks[-1].stop = max(blocks[-1].stop, stop)
                blocks[-1].members.append(tensor)
            else:
                blocks.append(_Block(start, stop, [tensor]))
        yield from blocks


def overlapped_names(tensors: Mapping[str, Tensor]) -> set[str]:
    shared = {id(x) for block in _blocks(tensors.values()) if len(block.members) > 1 for x in block.members}
    return {name for name, tensor in tensors.items() if id(tensor) in shared}


def overlapping_storages(tensors: Iterable[Tensor]) -> Iterator[list[tuple[Tensor, int]]]:
    """Groups of tensors, each tensor with the number of bytes that come before its storage in the group."""
    held: dict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        held[tensor.untyped_storage()].append(tensor)
    for block in _blocks(torch.empty(0, dtype=torch.uint8, device=x.device).set_(x) for x in held):
        if len(block.members) > 1:
            origin = block.start - block.start % _ALIGNMENT
            yield [(x, row.data_ptr() - origin) for row in block.members for x in held[row.untyped_storage()]]


def _copies_in(block: _Block, convert: Convert | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each member with its copy. Storages that overlap, as NumPy's slices make, still do and stay apart."""
    first, size = block.members[0], block.members[0].itemsize
    # The offset keeps its alignment, without all the memory that comes before it.
    offset = int(first.storage_offset())
    lead = min(offset, _ALIGNMENT + offset % _ALIGNMENT)
    origin, length = block.start - lead * size, lead + (block.stop - block.start) // size
    if len({x.untyped_storage().data_ptr() for x in block.members}) == 1:
        memory = _copied(first.detach().as_strided((length,), (1,), offset - lead), convert)
        for x in block.members:
            yield x, memory.as_strided(x.shape, x.stride(), (x.data_ptr() - origin) // size)
        return
    memory = _copied(first.new_zeros(length), convert)
    for x in block.members:
        start, stop = ((address - origin) // size for address in addresses(x))
        memory[start:stop] = _copied(x.detach().as_strided((stop - start,), (1,)), convert)
        yield x, torch.from_dlpack(memory[start:stop]).as_strided(x.shape, x.stride())


class Clones:
    """Copies of a set of tensors.

    Each copy has a source: the leaf on which its gradient arrives. That is the copy itself for a
    leaf, and is shared by overlapping views of one differentiable tensor.
    """

    def __init__(self, tensors: Iterable[Tensor], convert: Convert | None = None) -> None:
        tensors = list(tensors)
        self._origins = {
            id(view): view._base
            for block in _blocks(tensors)
            for view in block.members
            if len(block.members) > 1
            and view._base is not None
            and (view.grad_fn or not (view.requires_grad or view._base.requires_grad))
            and is_ordinary(view._base)
            and view._base.dtype == view.dtype
        }
        origins = [self.origin(tensor) for tensor in tensors]
        self._sources: dict[int, Tensor] = {}
        for block in _blocks(origins):
            for member, data in _copies_in(block, convert):
                self._sources[id(member)] = _dressed(data, member)
        for origin in origins:
            if id(origin) not in self._sources:
                self._sources[id(origin)] = _dressed(_copied(origin.detach(), convert), origin)

    def origin(self, tensor: Tensor) -> Tensor:
        return self._origins.get(id(tensor), tensor)

    def source(self, tensor: Tensor) -> Tensor:
        return self._sources[id(self.origin(tensor))]

    def held(self, tensor: Tensor) -> Tensor:
        """The copy for a model to keep: the source, or the same view of it."""
        needs_grad = (source := self.source(tensor)).requires_grad
        with torch.enable_grad():  # a view keeps its `grad_fn` when its base is frozen
            view = self._viewed(source.requires_grad_(tensor.requires_grad), tensor)
        source.requires_grad_(needs_grad)
        return view

    def _viewed(self, base: Tensor, tensor: Tensor) -> Tensor:
        if (origin := self.origin(tensor)) is tensor:
            return base
        offset = base.storage_offset() + tensor.storage_offset() - origin.storage_offset()
        return base.as_strided(tensor.shape, tensor.stride(), offset)

    def deriver(self, stand_ins: Mapping[int, Tensor] | None = None) -> Convert:
        """Maps each tensor to its copy. Each deriver makes the non-leaves anew, from the same sources.

        `stand_ins` replaces sources, by their `id`.
        """
        made: dict[int, Tensor] = {}

        def derive(tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                if (origin := self.origin(tensor)) is not tensor:
                    made[id(tensor)] = self._viewed(derive(origin), tensor)
                else:
                    source = (stand_ins or {}).get(id(self.source(tensor)), self.source(tensor))
                    made[id(tensor)] = source if tensor.is_leaf else source.clone()
            return made[id(tensor)]

        return derive


def _copied(data: Tensor, convert: Convert | None) -> Tensor:
    if data.is_conj():
        return _copied(data.conj(), convert).conj()
    if data.is_neg():
        return compat.negative_view(_copied(compat.negative_view(data), convert))
    converted = convert(data) if convert else data
    return data.clone() if converted is data else converted


def _dressed(data: Tensor, like: Tensor) -> Tensor:
    if type(like) is nn.Parameter:
        leaf: Tensor = nn.Parameter(data, like.requires_grad)
    else:
        leaf = data.detach().requires_grad_(like.requires_grad)
    if type(like) is type(leaf) and is_ordinary(like):
        vars(leaf).update(vars(like))  # marks such as `mark_dynamic`'s
    return leaf
