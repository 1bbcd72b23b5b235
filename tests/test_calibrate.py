"""`lowtide calibrate` and its file. A made-up stopwatch stands for the clock."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import lowtide
from lowtide import cli
from lowtide.cache.environment import environment
from lowtide.measure import calibrate as measuring
from lowtide.target import calibration
from lowtide.target.devices import Target, planning_for
from lowtide.target.gpus import H100
from lowtide.target.machines import CPU, machine_for, machine_of

HOST = torch.device("cpu")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(calibration.SETTING, str(path := tmp_path / "config" / "machines.json"))
    return path


@pytest.fixture(autouse=True)
def small_tensors(monkeypatch):
    monkeypatch.setattr(measuring, "_BEYOND_CACHE", 1 << 10)


def predicted_seconds():
    torch.compiler.reset()
    model = lowtide.apply_passes(nn.Linear(1024, 1024), executor="aten")
    return lowtide.explain(model, torch.empty(1024, 1024)).plans[0].before.seconds


def test_a_machine_that_takes_twice_as_long_gets_half_the_rates():
    quick, slow = (measuring.calibrate(HOST, lambda call, each=each: each) for each in (0.1, 0.2))
    for rate in ("float32_flops", "bfloat16_flops", "bandwidth"):
        assert slow[rate] == pytest.approx(quick[rate] / 2, rel=0.01)
    for time in ("launch", "turn", "draw"):
        assert slow[time] == pytest.approx(2 * quick[time], rel=0.01)


def test_the_command_writes_what_later_plans_use(file, monkeypatch, capsys):
    monkeypatch.setattr(cli, "calibrate", partial(measuring.calibrate, stopwatch=lambda call: (call(), 0.1)[1]))
    assert machine_for(HOST) == CPU
    assert cli.main(["calibrate", "--device", "cpu"]) == 0
    (constants,) = json.loads(file.read_text()).values()
    assert machine_for(HOST).float32_flops == constants["float32_flops"] != CPU.float32_flops
    assert str(file) in capsys.readouterr().out


def test_the_constants_reach_the_estimates_and_the_caches_key(file):
    seconds, key = predicted_seconds(), environment([HOST], "aten")
    calibration.save(file, calibration.entry_name(None), {"float32_flops": CPU.float32_flops / 10})
    assert predicted_seconds() > 8 * seconds
    assert environment([HOST], "aten") != key


def test_each_machine_has_its_own_entry(file, monkeypatch):
    calibration.save(file, calibration.entry_name(None), {"bandwidth": 1.0})
    with planning_for(Target(H100)):
        assert machine_for(HOST) == machine_of(H100)
        calibration.save(file, calibration.entry_name(H100), {"bandwidth": 2.0})
        assert machine_for(HOST).bandwidth == 2
    assert machine_for(HOST).bandwidth == 1
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    assert machine_for(HOST) == CPU


def test_the_file_is_in_the_users_own_folder_unless_it_is_switched_off(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    calibration.save(tmp_path / "lowtide" / "machines.json", calibration.entry_name(None), {"bandwidth": 1.0})
    assert machine_for(HOST) == CPU
    with pytest.raises(SystemExit):
        cli.main(["calibrate", "--device", "cpu"])
    monkeypatch.delenv(calibration.SETTING)
    assert machine_for(HOST).bandwidth == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "Expecting value"),
        (b"\xff\xfe", "decode"),
        (b"[1]", "must map"),
        (b'{"a": {"speed": 1}}', "no constant named 'speed'"),
        (b'{"a": {"bandwidth": 0}}', "bandwidth must be a positive number"),
        (b'{"a": {"bandwidth": NaN}}', "bandwidth must be a positive number"),
        (b'{"a": {"launch": "fast"}}', "launch must be a positive number"),
    ],
)
def test_a_damaged_file_is_an_error_until_it_is_written_again(file, text, reason):
    file.parent.mkdir()
    file.write_bytes(text)
    with pytest.raises(lowtide.LowtideError, match=f"machines.json cannot be read: .*{reason}.*lowtide calibrate"):
        lowtide.apply_passes(nn.Linear(2, 2))
    calibration.save(file, calibration.entry_name(None), {"bandwidth": 1.0})
    assert machine_for(HOST).bandwidth == 1
