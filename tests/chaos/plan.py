"""What a seed makes of a job and its fault."""

import random
from dataclasses import dataclass

PHASES = ["start-up", "negotiation", "transfer", "shutdown"]
SIGNALS = ["kill", "stop"]
# The victim's host loses its cable, all its input, all its output, or what one host sends it.
LOSSES = ["cut", "deaf", "mute", "pair"]
HOSTS = 3


@dataclass(frozen=True)
class Plan:
    seed: int
    fault: str
    phase: str
    transport: str
    # Each rank's host, from 1; or all 0 for this machine itself.
    hosts: tuple[int, ...]
    victim: int
    # For a loss between a pair of hosts, the one whose packets the victim's host drops.
    other_host: int = 0
    # From the victim's mark to the fault, before scaling.
    delay_s: float = 0.0
    has_launcher: bool = False

    @property
    def struck(self) -> set[int]:
        """The ranks that may rightly be blamed."""
        if self.fault in SIGNALS:
            return {self.victim}
        return self.ranks_on(self.hosts[self.victim])

    def ranks_on(self, host: int) -> set[int]:
        return {rank for rank, own in enumerate(self.hosts) if own == host}

    def __str__(self) -> str:
        where = f"hosts {''.join(map(str, self.hosts))}" if self.hosts[0] else "one host"
        how = ", under halay run" if self.has_launcher else ""
        return (
            f"seed {self.seed}: {self.fault} rank {self.victim} of {len(self.hosts)} in "
            f"{self.phase}, on {where}, over {self.transport}{how}"
        )


def draw(seed: int, transport: str | None, one_host: bool) -> Plan:
    dice = random.Random(seed)
    fault = dice.choice(SIGNALS if one_host else SIGNALS * 2 + LOSSES)
    phase = dice.choice(PHASES)
    is_spread = fault in LOSSES or (not one_host and dice.random() < 0.25)
    # With 10 ranks, the control tree has an inner node.
    size = dice.choice([3, 3, 4, 4, 5, 6, 10] if is_spread else [2, 3, 3, 4, 4, 5, 10])
    hosts = [0] * size
    if is_spread:
        count = dice.choice([2, HOSTS, HOSTS, HOSTS])
        hosts = [rank % count + 1 for rank in range(size)]
        if dice.random() < 0.5:
            hosts.sort()
    victim = dice.choice([0, size - 2, dice.randrange(size), dice.randrange(size)])
    # A rank that is stopped after its last call holds up nobody but its launcher.
    may_launch = not is_spread and (fault, phase) != ("stop", "shutdown")
    return Plan(
        seed=seed,
        fault=fault,
        phase=phase,
        transport=transport or dice.choice(["auto" if is_spread else "shm", "tcp"]),
        hosts=tuple(hosts),
        victim=victim,
        other_host=dice.choice(sorted(set(hosts) - {hosts[victim]}) or [0]),
        delay_s=dice.uniform(0, 0.05),
        has_launcher=may_launch and dice.random() < 0.2,
    )
