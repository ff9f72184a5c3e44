"""Faults for a virtual cluster. Each is a generator that does its damage, yields a description,
and then ends the fault."""

import os
import shutil

from support.traps import POINTS

_DAY_S = 86_400
_TEARS = "checkpoints/*/*", "records/*", "fences/*", "scheduler.db-wal"


def device_of(cluster, name):
    """Return the services that share a disk and a radio with this one."""
    both = ["scheduler", cluster.own_node]
    return both if cluster.own_node and name in both else [name]


def _any_device(cluster, chance):
    return device_of(cluster, chance.choice(["scheduler", *cluster.processes]))


def _restart_when_over(cluster, names, label, **how):
    victims = {name: cluster.processes[name] for name in names}
    yield label
    for name, victim in victims.items():
        if victim.is_dead and cluster.processes[name] is victim:
            cluster.start(name, **how)


def kill(cluster, chance):
    cluster.kill(name := chance.choice(list(cluster.processes)))
    yield from _restart_when_over(cluster, [name], name)


def kill_at_a_point(cluster, chance):
    """Whichever service first comes to a step of the work dies in it."""
    point = chance.choice(sorted(POINTS))
    alive = [name for name, each in cluster.processes.items() if not each.is_dead]
    trap = cluster.trap(" ".join(alive), point)
    for _ in range(20):
        cluster.wait(0.1 * bool(trap))
    has_sprung = not trap
    trap.clear()
    dead = [name for name in alive if cluster.processes[name].is_dead]
    yield from _restart_when_over(cluster, dead, has_sprung and f"{dead[0]} at {point}")


def lost_disk(cluster, chance):
    for name in (names := _any_device(cluster, chance)):
        cluster.kill(name)
        cluster.empty_disk(name)
    yield from _restart_when_over(cluster, names, "+".join(names))


def old_scheduler_folder(cluster, chance):
    """The scheduler's folder is put aside, and comes back in place of its successor's."""
    folder, aside = cluster.folder / "scheduler", cluster.folder / "aside"
    cluster.kill("scheduler")
    if aside.exists():
        shutil.rmtree(folder)
        aside.rename(folder)
    else:
        shutil.copytree(folder, aside, symlinks=True, ignore=shutil.ignore_patterns("*-shm"))
        cluster.empty_disk("scheduler")
    yield from _restart_when_over(cluster, ["scheduler"], "aside" if aside.exists() else "back")


def freeze(cluster, chance):
    victims = [cluster.processes[name] for name in _any_device(cluster, chance)]
    for victim in victims:
        victim.is_paused = True
    yield "+".join(victim.name for victim in victims)
    for victim in victims:
        if not victim.is_dead:
            victim.resume()


def split(cluster, chance):
    apart = {n for _ in range(chance.randint(1, 2)) for n in _any_device(cluster, chance)}
    with cluster.cut(*((a, b) for a in apart for b in cluster.processes if b not in apart)):
        yield "+".join(sorted(apart))


def long_outage(cluster, chance):
    names, seconds = list(cluster.processes), chance.choice((30, 70))
    with cluster.cut(*((a, b) for a in names for b in names if b not in device_of(cluster, a))):
        yield f"{seconds} s"
        cluster.wait(seconds)


def full_disk(cluster, chance):
    cluster.full_disks.update(names := _any_device(cluster, chance))
    yield "+".join(names)
    cluster.full_disks.difference_update(names)


def torn_write(cluster, chance):
    """The power fails, and one of the files that were written last is cut short or zeroed."""
    name = chance.choice(list(cluster.processes))
    cluster.kill(name)
    cluster.remount(name)
    found = (sorted((cluster.folder / name).glob(pattern))[-3:] for pattern in _TEARS)
    files = [file for each in found for file in each if file.stat().st_size]
    for file in chance.sample(files, min(1, len(files))):
        size, share = file.stat().st_size, chance.random()
        os.truncate(file, int(size * share))
        if chance.random() < 0.5:
            os.truncate(file, size)
        name += f": {file.name}"
    yield from _restart_when_over(cluster, [name.partition(":")[0]], name)


def clock_jump(cluster, chance):
    jump_s = chance.choice((-56 * 365 * _DAY_S, -3600, 3600, 3650 * _DAY_S))
    for name in (names := _any_device(cluster, chance)):
        cluster.clock_errors_s[name] = jump_s
    yield f"{'+'.join(names)} by {jump_s} s"


FAULTS = (
    kill, kill_at_a_point, lost_disk, lost_disk, old_scheduler_folder, freeze, split, split,
    long_outage, full_disk, torn_write, torn_write, clock_jump,
)  # fmt: skip
