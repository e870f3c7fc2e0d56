"""A pytree in few buffers, since a call pays for each that it takes or returns."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed[Tree]:
    """Its scalars of each dtype are stacked, and its other arrays stay as they are."""

    stacks: dict[str, Array]
    others: list[Array]
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})  # pyright: ignore[reportInvalidTypeForm]
    # For each leaf, the name of its stack, or None.
    places: tuple[str | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        leaves = list(map(jnp.asarray, leaves))
        places = tuple(None if x.ndim else x.dtype.name for x in leaves)

        def at(place: str | None) -> list[Array]:
            return [x for x, own in zip(leaves, places, strict=True) if own == place]

        stacks = {
            name: jnp.stack(at(name)) for name in sorted(filter(None, set(places)))
        }
        return cls(stacks, at(None), structure, places)

    def unpack(self) -> Tree:
        sources = {name: iter(stack) for name, stack in self.stacks.items()}
        others = iter(self.others)
        leaves = [next(sources[x] if x else others) for x in self.places]
        return self.structure.unflatten(leaves)
