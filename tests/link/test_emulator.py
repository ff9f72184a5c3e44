from dataclasses import replace

import pytest

from hecopipe.client.scenarios import load_scenario
from hecopipe.core.errors import InputError
from hecopipe.emulator.network import Network
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS, Bursts

PLAIN = replace(SCENARIOS["stable"], jitter_ms=0)


def arrivals(scenario, offers, seed=0):
    """Offer (time, source, bytes) packets, and return (time, number) for those that arrive."""
    network, seen, now = Network(scenario, seed), [], 0.0
    network.begin(0.0)
    for number, (at, source, size) in enumerate([*offers, (1e9, None, 0)]):
        while (due := max(network.next_event_at(), now)) <= at:
            now = due
            seen += [(now, packet) for packet, arrived in network.advance(now) if arrived]
        network.offer(at, source, "target", size, number)
    return seen


def load(tmp_path, text, name="file.txt"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_scenario(str(tmp_path / name))


def test_a_packet_takes_its_air_time_and_the_delay():
    assert arrivals(PLAIN, [(1, "a", 2500)]) == [(pytest.approx(1.011), 0)]


@pytest.mark.parametrize(("shared", "last"), [(True, 0.014), (False, 0.012)])
def test_hosts_take_turns_on_a_shared_channel(shared, last):
    seen = arrivals(replace(PLAIN, shared=shared), [(0, host, 2500) for host in "aabb"])
    assert [packet for _, packet in seen] == [0, 2, 1, 3]
    assert seen[-1][0] == pytest.approx(last)


def test_the_queue_holds_its_time_and_jitter_keeps_the_order():
    seen = arrivals(SCENARIOS["stable"], [(0, "a", 1000)] * 400)
    assert [packet for _, packet in seen] == list(range(250))


def test_a_rate_of_zero_stalls_and_an_outage_loses():
    assert arrivals(replace(PLAIN, rate=Rate([(1, 20), (2, 0)])), [(1.5, "a", 2500)]) == [
        (pytest.approx(3.011), 0)
    ]
    offers = [(at, "a", 100) for at in (0.5, 1.5, 3.5)]
    assert [p for _, p in arrivals(replace(PLAIN, outages=((1, 2),)), offers)] == [0, 2]


@pytest.mark.parametrize(
    ("changes", "share"), [({"loss": 0.05}, 0.05), ({"bursts": Bursts(0.5, 50, 950)}, 0.025)]
)
def test_loss_has_its_mean_and_follows_the_seed(changes, share):
    scenario, offers = replace(PLAIN, **changes), [(i / 50, "a", 100) for i in range(15_000)]
    seen = arrivals(scenario, offers)
    assert 1 - len(seen) / len(offers) == pytest.approx(share, rel=0.2)
    assert arrivals(scenario, offers) == seen != arrivals(scenario, offers, seed=1)


def test_the_named_traces_last_twenty_seconds():
    mobility, obstruction = load_scenario("mobility").rate, load_scenario("obstruction").rate
    assert mobility.period_s == obstruction.period_s == pytest.approx(20)
    assert [mobility.at(t) / 125_000 for t in (0, 5.5, 10.1, 10.5, 39.5)] == [20, 12, 0, 3, 20]
    assert [obstruction.at(t) / 125_000 for t in (11, 13, 16, 19)] == [20, 2, 0, 2]


@pytest.mark.parametrize(
    "text",
    [
        "0 20\n1.5 2.5\n",
        "# a walk\n\n0.0\t20 # near\n1.5\t2.5",
        "Kitchen\r\nseconds,Mbit/s\r\n0,20\r\n1.5,2.5\r\n,\r\n",
        '"0";"20"\n"1,5";"2,5"\n',
        "0\t20\n1,5\t2,5\n",
        "0, 20\n1.5, 2.5\n".encode("utf-16"),
    ],
    ids=range(6),
)
def test_a_trace_reads_however_it_was_saved(tmp_path, text):
    assert load(tmp_path, text).rate.steps == ((1.5, 20), (1.5, 2.5))


def test_a_mahimahi_trace(tmp_path):
    assert load(tmp_path, "1\n").rate.mean_mbit == pytest.approx(12)
    rate = load(tmp_path, "".join(f"{ms}\n{ms}\n" for ms in [*range(1, 101), 400])).rate
    assert rate.period_s == pytest.approx(0.4)
    assert [rate.at(t) / 125_000 for t in (0.07, 0.2, 0.39)] == pytest.approx([24, 0, 0.48])


def test_a_scenario_file_changes_its_base(tmp_path):
    (tmp_path / "walk.txt").write_text("0 16\n1 8\n")
    text = "base = 'loss'\ntrace = 'walk.txt'\nscale = 0.5\ndelay-ms = 3\noutages = [[5, 30]]\n"
    scenario = load(tmp_path, text + "bursts = {loss = 0.5, length_ms = 1, apart_ms = 2}")
    assert scenario.rate.steps == ((1, 8), (1, 4))
    changes = {"delay_ms": 3, "outages": ((5, 30),), "bursts": Bursts(0.5, 1, 2)}
    assert scenario == replace(SCENARIOS["loss"], rate=scenario.rate, **changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no lines"),
        ("0 20\n1 fast\n", "line 2: 'fast'"),
        ("0 20\n1 -3\n", "line 2: '-3'"),
        ("0 20\n1 nan\n", "line 2: 'nan'"),
        ("0 20\n2 10\n2 5\n", "line 3: time 2"),
        ("0 20\n1\n", "line 2 has 1"),
        ("0 0\n1 0\n", "never above zero"),
        ("20.5\n21.5\n", "line 1: 20.5 alone"),
        ("0.0\t\n1.0\t\n", "line 1: 0.0 alone"),
        ("#REF!\t20\n1\t10\n", "line 1: '#REF!'"),
        ("loss = 5", "loss: .* less than 1"),
        ("speed = 5", "speed: no such setting"),
        ("base = 'storm'", "one of stable"),
        ("trace = 'gone.txt'", "gone.txt"),
    ],
)
def test_a_bad_scenario_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)
