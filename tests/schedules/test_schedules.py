import re
from itertools import accumulate, product

import pytest
from zoo import SCHEDULES, random_schedule

from ipujax import Layout, schedules
from ipujax._runtime.spmd.ticks import LockStep
from ipujax.schedules._lookup import BUILT_IN, make_schedule

MAPPINGS = [m for stages in range(1, 5) for m in product(range(stages), repeat=stages)]
MAPPINGS += [(0, 1, 2, 3) * 2, (0, 1, 2, 3, 3, 2, 1, 0), (2, 0, 1) * 3, (2, 0, 1, 1, 0, 2), tuple(range(8))]


def play(lock_step, training):
    """Acts the table out with real slots, and returns the tasks in the order they ran."""
    schedule = lock_step.schedule
    last, done, stashes, inboxes = schedule.stages - 1, [], {}, {}
    slots = {(*link.source, *link.target): table for link, table in lock_step.slot_tables.items()}
    channels = {(*link.source, *link.target): i for i, c in enumerate(lock_step.channels) for link in c.links}
    splits = schedule.splits_backward

    def links(kind, s):
        found = {
            "F": [("F", s - 1)] * (s > 0),
            "B": [("F", s)] + [("B", s + 1)] * (s < last),
            "W": [("B", s)],
        }[kind]
        made = {
            "F": [("F", s + 1)] * (s < last) + [("B", s)] * training,
            "B": [("B", s - 1)] * (s > 0) + [("W", s)] * splits,
            "W": [],
        }[kind]
        return [(*source, kind, s) for source in found], [(kind, s, *target) for target in made]

    def place(link, m):
        if link[1] == link[3]:
            return stashes, (link, slots[link][m])
        channel = channels[link]
        assert slots[link][m] < lock_step.channels[channel].slots
        return inboxes, (channel, schedule.mapping[link[3]], slots[link][m])

    for tick in lock_step.ticks:
        outboxes = {}
        for device, jobs in tick.items():
            for job in jobs:
                handed, m = set(), job.micro_batch
                for kind, s in job.phases:
                    assert schedule.mapping[s] == device
                    needs, makes = links(kind, s)
                    for link in set(needs) - handed:
                        buffer, slot = place(link, m)
                        assert buffer.pop(slot) == (link, m)
                    for link in makes:
                        if link[2:] in job.phases:
                            handed.add(link)
                            continue
                        buffer, slot = place(link, m) if link[1] == link[3] else (outboxes, (channels[link], device))
                        assert slot not in buffer
                        buffer[slot] = (link, m)
                    done.append((kind, s, m))
        for link, m in outboxes.values():
            slot = place(link, m)[1]
            assert slot not in inboxes
            inboxes[slot] = (link, m)
    assert not stashes
    assert not inboxes
    return done


@pytest.mark.thorough
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("training", "recompute"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("counts", [[1, 2, 5], pytest.param([3, 8], marks=pytest.mark.slow)], ids=str)
def test_every_small_schedule_is_valid(name, training, recompute, counts):
    kinds = "F" if not training else "FBW" if name in ("zero_bubble", "dualpipe_v") else "FB"
    for mapping, count in product(MAPPINGS, counts):
        done = play(LockStep(make_schedule(name, mapping, count, training), recompute), training)
        assert len(done) == len(kinds) * len(mapping) * count
        for phase in product(kinds, range(len(mapping))):
            assert [m for *own, m in done if tuple(own) == phase] == list(range(count))


@pytest.mark.parametrize(("stages", "count"), list(product([2, 3, 4], [8, 12])))
def test_graphcore_tick_tables_and_stash_depths(stages, count):
    line = range(stages)
    for name, gap, ticks, depths in [
        ("grouped", 1, count + 2 * stages - 1, [2 * (stages - 1 - s) for s in line]),
        ("interleaved", 2, 2 * (count + stages - 1), [stages - 1 - s for s in line]),
        ("sequential", 2 * stages, 2 * stages * count, [0] * stages),
    ]:
        table = make_schedule(name, line, count).steps
        assert max(table.values()) + 1 == ticks
        for s, m in product(line, range(count)):
            assert table["F", s, m] == gap * m + s
            assert table["B", s, m] == gap * m + 2 * stages - 1 - s
        slots = Layout(schedule=name).timeline(stages=stages, micro_batches=count).stash_slots
        assert [max(n - 1, 0) for n in slots] == depths  # Graphcore leaves out the one being worked on


@pytest.mark.parametrize(
    ("name", "mapping", "time", "slots"),
    [
        ("gpipe", [0, 1, 2, 3], 33, [8, 8, 8, 8]),
        ("1f1b", [0, 1, 2, 3], 33, [4, 3, 2, 1]),
        ("1f1b", [0, 1, 2, 3] * 2, 28.5, None),
        ("zero_bubble", [0, 1, 2, 3], 27, [4, 3, 2, 1]),
        ("zero_bubble", [0, 1, 2, 3, 3, 2, 1, 0], 25.5, None),
    ],
)
def test_ideal_times_are_the_published_ones(name, mapping, time, slots):
    timeline = Layout(schedule=name, device_mapping=mapping).timeline(stages=len(mapping), micro_batches=8)
    assert timeline.ideal_time == time
    assert timeline.ideal_bubble == pytest.approx(1 - 24 / time)
    assert timeline.time >= time
    assert slots in (None, timeline.stash_slots)


@pytest.mark.parametrize(("devices", "rounds"), list(product([2, 3, 5], [2, 3])))
def test_bubbles_follow_the_formulas(devices, rounds):
    count, line, (f, b, w) = devices * rounds, list(range(devices)), (3, 4, 2)

    def bubble(name, mapping):
        costs = [[cost * devices / len(mapping) for cost in (f, b, w)]] * len(mapping)
        timeline = Layout(schedule=name, device_mapping=mapping).timeline(micro_batches=count, costs=costs)
        return timeline.ideal_time - count * (f + b + w)

    assert bubble("gpipe", line) == bubble("1f1b", line) == (devices - 1) * (f + b + w)
    assert bubble("1f1b", line * 3) == pytest.approx((devices - 1) * (f + b + w) / 3)
    assert bubble("zero_bubble", line) == (devices - 1) * (f + b - w)


@pytest.mark.parametrize("count", [2, 8])
def test_1f1b_on_two_devices_keeps_its_order_and_loses_little_to_lock_step(count):
    done = play(LockStep(make_schedule("1f1b", (0, 1), count)), training=True)
    assert "".join(kind for kind, stage, _ in done if stage == 0) == "F" + "FB" * (count - 1) + "B"
    assert "".join(kind for kind, stage, _ in done if stage == 1) == "FB" * count
    timeline = Layout(schedule="1f1b").timeline(stages=2, micro_batches=count)
    assert timeline.time == timeline.ideal_time == 3 * (count + 1)
    assert timeline.stash_slots == [2, 0]


def test_a_tick_costs_its_slowest_device():
    # F0 | F0 and F1+B1 | F1+B1 | B0 | B0, with F0 = 1, B0 = 2 and F1+B1 = 15.
    assert Layout().timeline(stages=2, micro_batches=2, costs=[1, 5]).time == 1 + 15 + 15 + 2 + 2
    assert Layout(replicas=2).timeline(stages=1, micro_batches=8).time == 4 * 3
    assert Layout(schedule="sequential", recompute=True).timeline(stages=2, micro_batches=1).time == 7


@pytest.mark.parametrize("splits", [False, True])
def test_lock_step_keeps_any_order_and_never_overwrites_a_slot(splits):
    for seed, mapping in enumerate(MAPPINGS):
        written = random_schedule(seed, splits, forwards_in_order=False)
        done = play(LockStep(make_schedule(written, mapping, 4)), training=True)
        for device, order in enumerate(written(mapping, 4)):
            assert [task for task in done if mapping[task[1]] == device] == order


@pytest.mark.parametrize("devices", [2, 3, 4])
def test_dualpipe_v_has_the_published_stash_and_less_bubble_than_1f1b(devices):
    line, count = list(range(devices)), 4 * devices
    mapping = line + line[::-1]
    for order in schedules.dualpipe_v(mapping, count):
        held = accumulate({"F": 1, "B": 0, "W": -1}[task.kind] for task in order)
        assert max(held) == 2 * devices + 1
    ours = Layout(schedule="dualpipe_v", device_mapping=mapping).timeline(micro_batches=count)
    assert ours.ideal_bubble < 0.5 * Layout(schedule="1f1b").timeline(stages=devices, micro_batches=count).ideal_bubble


@pytest.mark.parametrize("function", BUILT_IN.values(), ids=BUILT_IN)
def test_the_picture_in_a_docstring_is_what_the_function_returns(function):
    pattern = r"mapping \[([^]]*)\] and (\d+) micro-batches:(.*)Example:"
    listed, count, picture = re.search(pattern, function.__doc__, re.S).groups()
    mapping = [int(device) for device in listed.split(",")]
    for row, order in zip(picture.strip().splitlines(), function(mapping, int(count)), strict=True):
        kinds = [task.kind.lower() if mapping[task.stage] in mapping[: task.stage] else task.kind for task in order]
        assert re.findall(r"\w+", row) == [f"{kind}{task.micro_batch}" for kind, task in zip(kinds, order, strict=True)]


@pytest.mark.parametrize("executor", ["spmd", "mpmd"])
def test_a_fused_last_stage_stashes_nothing(executor):
    assert Layout(executor=executor).timeline(stages=4, micro_batches=8).stash_slots == [7, 5, 3, 0]
