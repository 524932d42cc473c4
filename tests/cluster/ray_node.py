"""One Ray node, until its input closes: ray_node.py ADDRESS FOLDER [HEAD].

`ray start` refuses to join a cluster under the setting that stops Ray from looking for a public address.
"""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, folder, *head = sys.argv[1:]
    role = {"gcs_address": head[0]} if head else {"gcs_server_port": 6379, "include_dashboard": False}
    settings = RayParams(
        node_ip_address=address,
        temp_dir=folder,
        num_cpus=2,
        num_gpus=0,
        object_store_memory=100 << 20,
        include_log_monitor=False,
        no_monitor=True,
        **role,
    )
    Node(settings, head=not head, shutdown_at_exit=False, spawn_reaper=False)
    print("ready", flush=True)
    sys.stdin.read()
