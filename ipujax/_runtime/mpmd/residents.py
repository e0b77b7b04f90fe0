"""Where each resident lies during a batch, and whether the state's own array can serve for it."""

from collections.abc import Sequence
from typing import NamedTuple

from ipujax._compiler.stacks.bands import Origin, Window
from ipujax._compiler.traced import Role, of_role
from ipujax._runtime.micro_batches import MicroBatching, Resident
from ipujax._runtime.mpmd.storage import MpmdStorage
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.banded import AnyPlacement, BandedPlacement, members_of


class Loan(NamedTuple):
    """An array of the state that serves as it is stored. It is copied if `owner` is another device."""

    role: Role
    position: int  # in the state's list
    member: int  # among the JAX arrays that are stored there
    owner: int | None


class ResidentPlacements:
    """Each resident has a placement in which jobs work on it, and one in which it is stored between them.

    The two differ only for sharded or offloaded weights and their gradient totals. Those are *streamed*.
    """

    def __init__(self, batching: MicroBatching, storage: MpmdStorage) -> None:
        self._batching, self._submeshes, self._state = batching, storage.submeshes, storage.placements

    def working(self, resident: Resident) -> Placement:
        submeshes, leaf = self._submeshes, self._batching.shape_of(resident)
        split = submeshes.split_in(members_of(self._in_state(resident)[0])[0]) if resident.role_in_model else ()
        place = submeshes.placement if resident.is_shared else submeshes.placement_for_each
        return place(resident.device, leaf, split)

    def stored(self, resident: Resident) -> Placement:
        """A sharded total is the sum of all replicas' totals, so it has no axis for them."""
        if resident.role_in_model is None:
            return self.working(resident)
        submeshes, (whole, _) = self._submeshes, self._in_state(resident)
        if not submeshes.differs_by_replica(like := members_of(whole)[0]):
            return self.working(resident).moved(like.offloaded)
        leaf, spared = (
            self._batching.shape_of(resident),
            whole.bands.axis if isinstance(whole, BandedPlacement) else None,
        )
        sharded = submeshes.placement(resident.device, leaf, submeshes.split_in(like), True, like.offloaded, spared)
        return sharded if submeshes.differs_by_replica(sharded) else self.working(resident).moved(like.offloaded)

    def is_streamed(self, resident: Resident) -> bool:
        return self.stored(resident) != self.working(resident)

    def is_sharded(self, resident: Resident) -> bool:
        return self.stored(resident).moved(to_host=False) != self.working(resident)

    def loan(self, resident: Resident) -> Loan | None:
        """None if the state has no such array, keeps it in other bands, or has offloaded it from another device."""
        loan = self._in_same_bands(resident)
        return None if self.is_away(resident) and self.stored(resident).offloaded else loan

    def is_away(self, resident: Resident) -> bool:
        """Whether the state keeps that array, or that total's weight, on another device."""
        return (loan := self._in_same_bands(resident)) is not None and loan.owner != resident.device

    def _in_same_bands(self, resident: Resident) -> Loan | None:
        if (role := resident.role_in_model) is None:
            return None
        placement, (position, window) = self._in_state(resident)
        windows: Sequence[Window | None] = placement.bands.windows if isinstance(placement, BandedPlacement) else [None]
        if window not in windows:
            return None
        member = windows.index(window)
        return Loan(role, position, member, self._submeshes.device_of(members_of(placement)[member]))

    def _in_state(self, resident: Resident) -> tuple[AnyPlacement, Origin]:
        role, origin = self._batching.origin_of(resident)
        return of_role(self._state.program_inputs, role)[origin.position], origin
