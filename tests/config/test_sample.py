import re
from pathlib import Path

from oslo_config import generator

from capacity.config import options

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "etc/capacity.conf.sample"


def test_sample_is_what_the_generator_writes(tmp_path):
    fresh = tmp_path / "sample"
    generator.main(["--config-file", str(ROOT / "etc/config-generator.conf"), "--output-file", str(fresh)])
    assert SAMPLE.read_text() == fresh.read_text(), "run oslo-config-generator --config-file etc/config-generator.conf"


def with_a_backend(text):
    text = text.replace("#enabled_backends = <None>", "enabled_backends = example-file")
    head, section, tail = text.partition("[example-file]")
    tail = tail.replace("#volume_driver", "volume_driver", 1).replace("#path = <None>", "path = .", 1)
    return head + section + tail


def test_sample_loads_once_a_backend_is_enabled(load):
    backend = load(with_a_backend(SAMPLE.read_text())).backends["example-file"]
    assert (backend.driver_name, backend.load_error) == ("file", None)


def test_defaults_shown_in_the_sample_are_the_real_ones(load):
    def values(config):
        sections = [config.conf[name] for name in options.SECTIONS] + [config.backends["example-file"].conf]
        return [*map(dict, sections), [config.conf[opt.dest] for opt in options.DEFAULT_OPTIONS]]

    text = with_a_backend(SAMPLE.read_text())
    uncommented, count = re.subn(r"(?m)^#(\w+ = )(?!<None>)", r"\1", text)
    assert count > 20
    assert values(load(uncommented)) == values(load(text))


def test_manual_lists_every_core_option():
    manual = (ROOT / "docs/configuration.md").read_text()
    core = (*options.DEFAULT_OPTIONS, *options.DATABASE_OPTIONS, *options.BACKEND_OPTIONS, *options.TRACE_OPTIONS)
    assert [opt.dest for opt in core if f"`{opt.dest}`" not in manual] == []
