"""The variants: what each aims at. It imports nothing heavy, since the command line's help lists them."""

from collections.abc import Mapping
from typing import NamedTuple

from onnxhone.arguments import Texts, names_in
from onnxhone.errors import unknown_name

_STATIC, _DYNAMIC = "int8-static", "int8-dynamic"


class Variant(NamedTuple):
    name: str
    bits: int = 32  # Of its narrowest weights. At 32 it has no plan.
    kernels: Mapping[str, tuple[str, ...]] = {}  # For each kind of layer, the integer forms that it tries in turn.
    insists_on: str = ""  # The form that it is named for, and uses even where float is faster.
    widens: bool = False  # Whether it is the model computing in fp32, whatever that does to its size.
    note: str = ""

    @property
    def is_integer(self) -> bool:
        return self.bits <= 8


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("slim"),
        Variant("fp16", 16, note="for size on CPUs, which compute it in fp32, and for speed on GPUs"),
        Variant("int8", 8, {"conv": (_STATIC,), "product": (_DYNAMIC, _STATIC), "recurrent": (_DYNAMIC,)}),
        Variant(_STATIC, 8, {"conv": (_STATIC,), "product": (_STATIC, _DYNAMIC)}, insists_on=_STATIC),
        Variant(_DYNAMIC, 8, {"product": (_DYNAMIC,), "recurrent": (_DYNAMIC,)}, insists_on=_DYNAMIC),
        Variant("int8-weights", 8),
        Variant("int4-weights", 4),
        Variant("fp32", widens=True),
    )
}
DEFAULT_VARIANTS = ("slim", "fp16", "int8")


def find_variants(names: Texts) -> list[Variant]:
    for name in names_in(names) or [""]:
        if name not in VARIANTS:
            raise unknown_name("variant", name, VARIANTS)
    return [VARIANTS[name] for name in names_in(names)]
