import importlib.util
import socket

import pytest

from tokenrig.errors import TokenrigError
from tokenrig.load.cluster.crew import check_cluster
from tokenrig.load.cluster.parcel import pack, unpack
from tokenrig.plan.read import read_plan
from tokenrig.plan.target import Tls


@pytest.mark.parametrize("address", ["local", "", "ray://head:10001", "head", "head:99999", "-x:1", "head:1\n"])
def test_only_an_existing_clusters_address_is_accepted(address):
    with pytest.raises(TokenrigError, match="HOST:PORT"):
        read_plan({"load": {"ray": address}})


def test_source_addresses_are_refused_beside_a_cluster():
    with pytest.raises(TokenrigError, match="source addresses"):
        read_plan({"target": {"source_addresses": ["127.0.0.2"]}, "load": {"ray": "auto"}})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TokenrigError, match=r"pip install .*\[ray\]"):
        check_cluster("auto")


def test_a_closed_port_is_refused_before_ray_is_started(cli):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = cli.run("--sim", "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert run.code == 2
    assert "cannot reach a cluster" in run.output


def test_tls_files_travel_and_are_found_in_the_nodes_folder(tmp_path):
    for name in ("ca", "both"):
        (tmp_path / name).write_text(name)
    packed, files = pack(Tls(ca_file=tmp_path / "ca", cert_file=tmp_path / "both", key_file=tmp_path / "both"))
    (node := tmp_path / "node").mkdir()
    for name, path in files.items():
        path.rename(node / name)
    tls = unpack(packed, node)
    assert [path.read_text() for path in (tls.ca_file, tls.cert_file, tls.key_file)] == ["ca", "both", "both"]
