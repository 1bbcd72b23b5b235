"""`Hosted`: a weight, a gradient or optimizer state that lives on the host, and reports the device that it is used on.

Any op on it is right, since it fetches its operands and writes back what it changes. Compiled code, and an update in
pieces, move the contents themselves, beside their work.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import return_and_correct_aliasing, tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.compat.storages import become, change_only_shape, is_held_by_torch, of_class, tensor_on
from lowtide.compat.subclass import NO_TORCH_FUNCTION, composite_kernel, hollow
from lowtide.errors import LowtideError
from lowtide.hosting.cells import Cell, pieces_of
from lowtide.hosting.homes import drop_pages, new_home, pinned_in_place
from lowtide.hosting.link import finish_transfers
from lowtide.policy import policy

aten = torch.ops.aten

_OWN_ATTRIBUTES = ("_cell", "_is_param")
_LISTWISE = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


class Hosted(Tensor):
    _cell: Cell
    # The class that a weight had before, if that was not torch's own.
    kind: type | None = None
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, cell: Cell, like: Tensor | None = None) -> Hosted:
        tensor = hollow(cls, cell.home if like is None else like, cell.device)
        tensor._cell = cell
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if kernel := composite_kernel(func):
            return kernel(*args, **kwargs)
        if (special := _SPECIAL.get(func)) and (result := special(func, *args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            return _reshaped_in_place(func, args, kwargs)
        if func.is_view and isinstance(args[0], Hosted):
            return _views(func, args, kwargs)
        if func.__name__.startswith(_LISTWISE):
            return _item_by_item(func, args, kwargs)
        return _by_rows(func, args, kwargs) if _can_go_by_rows(func, args, kwargs) else _fetching(func, args, kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, Hosted):
            if new.device != self.device or not can_be_hosted(new) or new.untyped_storage().nbytes() != new.nbytes:
                bring_back(self, new)  # a part of a larger tensor is meant to go on sharing its memory
                return
            new = evicted(new)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._cell = new._cell

    def data_ptr(self) -> int:
        """An accelerator's kernels can reach pinned memory."""
        return on_host(self).data_ptr()

    def tolist(self) -> Any:
        return on_host(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        plain = on_host(self) if force or self.is_cpu else fetched(self)
        return plain.requires_grad_(self.requires_grad).numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Hosted({tensor_on(self._cell.to_show(), self)!r}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = as_kind(evicted(self), self.kind).requires_grad_(self.requires_grad)
        vars(twin).update({name: copy.deepcopy(x, memo) for name, x in vars(self).items() if name != "_cell"})
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a module's own weights come back hosted. The empty tensor lets `map_location` change their device."""
        plain = on_host(self).requires_grad_(self.requires_grad)
        if not isinstance(self, nn.Parameter):
            return plain.__reduce_ex__(protocol)
        attributes = {name: value for name, value in vars(self).items() if name != "_cell"}
        return loaded, (plain, torch.empty(0, device=self.device), self.kind, attributes)


def loaded(plain: Tensor, on_device: Tensor, kind: type | None, attributes: dict[str, Any]) -> Tensor:
    """Pickles name this function."""
    weight = as_kind(evicted(plain, on_device.device), kind).requires_grad_(plain.requires_grad)
    vars(weight).update(attributes)
    return weight


def can_be_hosted(tensor: Any) -> bool:
    """A vector is a bias or a scale, which is not worth a transfer unless it is long."""
    is_ordinary = isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_ordinary or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout is not torch.strided:
        return False
    fewest = policy().fewest_hosted * (4 if tensor.ndim < 2 else 1)
    return not (tensor.is_quantized or tensor.is_complex() or tensor.is_nested) and tensor.numel() >= fewest


def evicted(tensor: Tensor, device: torch.device | None = None) -> Hosted:
    """A hosted copy."""
    device = device or tensor.device
    with torch.no_grad():
        source = _readable_on_host(tensor) if isinstance(tensor, Hosted) else tensor.detach()
        home = new_home(source, device).copy_(source)
    drop_pages(source)
    drop_pages(home)
    return Hosted(Cell(home, device))


def send_to_host(leaf: Tensor, device: torch.device | None = None) -> bool:
    """Make `leaf` itself a hosted tensor for `device`. False if torch holds it, and would go on using the old one."""
    if is_held_by_torch(leaf):
        return False
    device, gradient = device or leaf.device, leaf.grad
    kind = None if type(leaf) in (Tensor, nn.Parameter) else type(leaf)
    home = pinned_in_place(leaf) if leaf.is_cpu and device.type != "cpu" else None
    twin = as_kind(evicted(leaf, device) if home is None else Hosted(Cell(home, device)), kind)
    vars(twin).update(vars(leaf), **{"_is_param": True} if isinstance(leaf, nn.Parameter) else {})
    become(leaf, twin)
    leaf.grad = gradient if gradient is None else gradient.to(device)
    return True


def bring_back(hosted: Hosted, plain: Tensor | None = None) -> None:
    """Make `hosted` itself an ordinary tensor again, with its own values or with these."""
    if is_held_by_torch(hosted):
        raise LowtideError("a weight that is on the host cannot be moved while an autograd graph or a view holds it")
    kind = hosted.kind or (nn.Parameter if isinstance(hosted, nn.Parameter) else Tensor)
    twin, gradient = of_class(kind, fetched(hosted) if plain is None else plain), hosted.grad
    vars(twin).update({name: value for name, value in vars(hosted).items() if name not in _OWN_ATTRIBUTES})
    become(hosted, twin)
    if gradient is not None and gradient.shape == hosted.shape:
        hosted.grad = gradient.to(hosted.device, hosted.dtype)


def as_kind(hosted: Hosted, kind: type | None) -> Hosted:
    """A library's own class of weight, such as a quantised one, keeps its methods."""
    if kind:
        hosted.__class__ = _hosted_class(kind)
    return hosted


@cache
def _hosted_class(kind: type) -> type[Hosted]:
    return type(f"Hosted{kind.__name__}", (Hosted, kind), {"kind": kind})


def cell_of(hosted: Hosted) -> Cell:
    return hosted._cell


def to_read(tensor: Tensor) -> Tensor:
    """The plain tensor that a transfer in starts from."""
    return tensor_on(tensor._cell.to_read(), tensor) if isinstance(tensor, Hosted) else tensor


def to_write(tensor: Tensor) -> Tensor:
    return tensor_on(tensor._cell.to_write(), tensor) if isinstance(tensor, Hosted) else tensor


def on_host(hosted: Hosted) -> Tensor:
    """A plain tensor on its home."""
    return tensor_on(hosted._cell.to_show(), hosted)


def fetched(hosted: Hosted) -> Tensor:
    """A plain copy on its device."""
    source = to_read(hosted)
    plain = source.to(hosted.device, copy=True)
    drop_pages(source)
    return plain


def lent(hosted: Hosted) -> Hosted:
    """A tensor that keeps these values, and takes no memory unless they change."""
    return Hosted(hosted._cell.lent(), hosted)


def covers_its_cell(hosted: Hosted) -> bool:
    return hosted.nbytes == hosted._cell.home.nbytes and 0 not in hosted.stride()


def _readable_on_host(hosted: Hosted) -> Tensor:
    hosted._cell.to_read()
    finish_transfers([hosted.device])
    return tensor_on(hosted._cell.home.untyped_storage(), hosted)


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return tree_leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in traits_of(func).written])


def _fetching(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A CPU works on the homes themselves."""
    written = {id(each) for each in _written_by(func, args, kwargs)}
    operands = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, Hosted)}
    homes = {key: (to_write if key in written else to_read)(each) for key, each in operands.items()}
    plain = {key: home.to(operands[key].device) for key, home in homes.items()}
    args, kwargs = tree_map(lambda x: plain.get(id(x), x), (args, kwargs))
    results = func(*args, **kwargs)
    for key, home in homes.items():
        if key in written and plain[key] is not home:
            home.copy_(plain[key])
        drop_pages(home)
    originals = {id(each): operands[key] for key, each in plain.items()}
    return tree_map(lambda x: originals.get(id(x), x), results)


def _can_go_by_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_elementwise = torch.Tag.pointwise in func.tags or func in (aten.zero_.default, aten.fill_.Scalar)
    if not is_elementwise or list(map(id, _written_by(func, args, kwargs))) != [id(args[0])] or not args[0].ndim:
        return False
    return all(x.shape in ((), args[0].shape) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))


def _by_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """So adding into a large gradient takes little of the device."""
    for rows in pieces_of(args[0]):
        _fetching(func, *tree_map(lambda x, at=rows: x[at] if isinstance(x, Tensor) and x.ndim else x, (args, kwargs)))
    return args[0]


def _item_by_item(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """So an op on lists never has all of its tensors on the device."""
    count, results = len(args[0]), []
    if func.__name__.endswith(".Tensor") and func.__name__.startswith("_foreach_addc"):  # its scalars are one tensor
        return _fetching(func, args, kwargs)
    for at in range(count):
        item: list[Any] = [each[at : at + 1] if isinstance(each, (list, tuple)) else each for each in args]
        if func is aten._foreach_mul_.Tensor and isinstance(item[0][0], Hosted):
            item[0][0].mul_(item[1])
        else:
            results.append(_fetching(func, item, kwargs))
    return None if not results or results[0] is None else [each for result in results for each in result]


def _views(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base, cell = args[0], args[0]._cell
    likes = func(tensor_on(cell.home.untyped_storage(), base), *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # a view shares its base's version counter
        views = tree_map(lambda like: Hosted(cell, like), likes)
    return return_and_correct_aliasing(func, args, kwargs, views)


def _reshaped_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.__name__.startswith(("set_", "resize_")):
        raise LowtideError(f"{func} cannot change the memory of a tensor that is on the host: assign to its .data")
    return change_only_shape(func, args, kwargs)


def _copy_into(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    finish_transfers({each.device for each in (target, source) if isinstance(each, Hosted)})
    ends = to_write(target), to_read(source)
    func(*ends)
    for each in ends:
        if type(each) is Tensor and each.layout is torch.strided:
            drop_pages(each)
    return target


def _to_the_host(func: Any, hosted: Hosted, **options: Any) -> Any:
    if options.get("device") != torch.device("cpu"):
        return NotImplemented
    plain = func(home := _readable_on_host(hosted), **options)
    drop_pages(home)
    return plain


def _filled_like(func: Any, hosted: Hosted, value: float = 0, **options: Any) -> Any:
    """This is how optimizers make their state. The device fills it, so the host never touches the pages."""
    if options.get("device") not in (None, hosted.device) or not covers_its_cell(hosted):
        return NotImplemented
    like = aten.empty_like.default(hosted, **options | {"device": torch.device("meta")})
    return Hosted(Cell(new_home(like, hosted.device), hosted.device)).fill_(value)


def _only_its_layout(func: Any, hosted: Hosted, *args: Any, **options: Any) -> Tensor:
    like = torch.empty_strided(hosted.shape, hosted.stride(), dtype=hosted.dtype, device="meta")
    return func(like, *args, **options | {"device": options.get("device") or hosted.device})


def _only_its_type(func: Any, hosted: Hosted, *args: Any, **options: Any) -> Tensor:
    return func(torch.empty(0, dtype=hosted.dtype, device=hosted.device), *args, **options)


def _norm(func: Any, hosted: Hosted, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    is_known = hosted._cell.norm is not None and covers_its_cell(hosted) and hosted.dtype is hosted._cell.home.dtype
    is_usual = ord == 2 and not dim and not keepdim and dtype in (None, hosted.dtype)
    return hosted._cell.norm.clone() if is_known and is_usual else NotImplemented  # type: ignore[union-attr]


def _scale(func: Any, hosted: Tensor, factor: Any) -> Any:
    if not isinstance(hosted, Hosted) or (isinstance(factor, Tensor) and factor.ndim) or isinstance(factor, complex):
        return NotImplemented
    cell = hosted._cell
    if not cell.is_gradient or cell.is_shown or not covers_its_cell(hosted) or hosted.dtype is not cell.home.dtype:
        return NotImplemented
    cell.scale(factor)
    return hosted


_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: _copy_into,
    aten._to_copy.default: _to_the_host,
    aten.zeros_like.default: _filled_like,
    aten.full_like.default: _filled_like,
    aten.empty_like.default: _only_its_layout,
    **dict.fromkeys((aten.new_empty.default, aten.new_empty_strided.default, aten.new_zeros.default), _only_its_type),
    aten.linalg_vector_norm.default: _norm,
    aten.mul_.Tensor: _scale,
    aten.mul_.Scalar: _scale,
}
