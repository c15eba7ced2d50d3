"""A job gets the same verdict, leak or large allocation, on simulated machines of very different speeds."""

import itertools
import random
from typing import NamedTuple

import pytest

from safetrain.memory import work
from safetrain.memory.growth import Growth, Reading
from safetrain.memory.work import CpuSample, WorkClock
from tests.memory.processes import MIB

LIMIT_MIB = 1024


class Machine(NamedTuple):
    slowness: float = 1  # how many times longer than usual computing and waiting take
    fault_mib_a_second: float = 2000
    cpu_share: float = 1
    seconds_between_readings: float = 0.03


MACHINES = {
    "usual": Machine(),
    "fast": Machine(slowness=0.2, fault_mib_a_second=12_000),
    "slow": Machine(slowness=20, fault_mib_a_second=100),
    "slow page faults": Machine(fault_mib_a_second=10),
    "busy": Machine(cpu_share=0.05),
    "busy, with slow page faults": Machine(fault_mib_a_second=30, cpu_share=0.2),
    "starved supervisor": Machine(seconds_between_readings=1),
}


class Phase(NamedTuple):
    """What a job does evenly for a while. Seconds are those of the usual machine."""

    mib: float = 0
    computes: float = 0
    sleeps: float = 0
    writes: bool = False  # as the phase ends


IMPORTS = [Phase(mib=250, computes=4, writes=True)]
ALLOCATION = [Phase(mib=2048, computes=0.3)]


def leak(step, steps=10_000):
    return [step] * steps


LEAK, DEAD_END, WORTH_A_RESTART = (False, True), (True, False), (True, True)
JOBS = {
    "one allocation at the start": ([Phase(mib=10, computes=0.03, writes=True), *ALLOCATION], DEAD_END),
    "one allocation after the imports": ([*IMPORTS, *ALLOCATION], DEAD_END),
    "one allocation after flat training": ([*IMPORTS, Phase(computes=100), *ALLOCATION], DEAD_END),
    "a batch of many large tensors": ([*IMPORTS, *[Phase(mib=50, computes=0.04)] * 40], DEAD_END),
    "one allocation on top of a leak": ([*IMPORTS, Phase(mib=300, computes=100), *ALLOCATION], WORTH_A_RESTART),
    "a leak that computes": (leak(Phase(mib=1, computes=0.03)), LEAK),
    "a leak that waits": (leak(Phase(mib=1, sleeps=0.04)), LEAK),
    "a leak of 100 MiB an epoch": ([*IMPORTS, *[Phase(computes=10), Phase(mib=100)] * 10], LEAK),
    "a leak that begins late": ([*IMPORTS, Phase(computes=200), *leak(Phase(mib=1, computes=0.03))], LEAK),
}


def readings(phases, machine):
    """Yield the time, the MiB, the CPU sample and whether the job has written, for each reading of a simulated run."""
    rng, now, due, totals, has_written = random.Random(0), 0.0, 0.0, [0.0, 0.0, 0.0], False
    for phase in phases:
        user, system = phase.computes * machine.slowness, phase.mib / machine.fault_mib_a_second
        stages = [
            ((user + system) / machine.cpu_share, (phase.mib, user, system), False),
            (phase.sleeps * machine.slowness, (0, 0, 0), True),
        ]
        for seconds, gains, is_asleep in stages:
            while due < now + seconds:
                mib, *cpu = (total + gain * (due - now) / seconds for total, gain in zip(totals, gains))
                yield due, mib, CpuSample(*cpu, is_asleep), has_written
                due, has_written = due + machine.seconds_between_readings * rng.uniform(0.5, 1.5), False
            now, totals = now + seconds, [total + gain for total, gain in zip(totals, gains)]
        has_written |= phase.writes
    yield due, totals[0], CpuSample(*totals[1:], False), has_written


def verdict(phases, machine, monkeypatch, *, knows_state=True):
    """Return whether the supervisor blames one large allocation at the limit, and whether it would restart the job."""
    monkeypatch.setattr(work, "seconds_per_addition", lambda: 20e-9 * machine.slowness)
    samples = []
    growth, last_write = Growth(WorkClock(lambda: samples[-1])), Reading(0.0, 0)
    for seconds, mib, sample, has_written in readings(phases, machine):
        samples.append(sample if knows_state else sample._replace(is_asleep=None))
        last_write = growth.latest if has_written else last_write
        growth.add(seconds, int(mib * MIB))
        if mib > LIMIT_MIB:
            cause = growth.cause(last_write)
            return "one large allocation" in cause.text, cause.restart_helps
    pytest.fail("the job stayed under the limit")


@pytest.mark.parametrize(("job", "machine"), list(itertools.product(JOBS, MACHINES)))
def test_the_verdict_is_the_same_on_every_machine(job, machine, monkeypatch):
    phases, expected = JOBS[job]
    assert verdict(phases, MACHINES[machine], monkeypatch) == expected


@pytest.mark.parametrize("machine", ["usual", "fast", "slow", "slow page faults"])
@pytest.mark.parametrize("job", JOBS)
def test_cpu_times_alone_give_that_verdict_on_a_machine_that_is_not_busy(job, machine, monkeypatch):
    phases, expected = JOBS[job]
    assert verdict(phases, MACHINES[machine], monkeypatch, knows_state=False) == expected


@pytest.mark.parametrize("machine", ["usual", "slow", "busy, with slow page faults"])
def test_a_job_that_writes_while_its_memory_shoots_up_may_have_saved(machine, monkeypatch):
    phases = leak(Phase(mib=50, computes=0.02, writes=True))
    assert verdict(phases, MACHINES[machine], monkeypatch) == WORTH_A_RESTART
