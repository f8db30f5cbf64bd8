"""A round in SimGrid. Debian's Python runs this file, with the case as JSON on its input.

Each party has `up`, `down` and `latency`. A job is a list of steps, each a transfer (sender, receiver, bytes) or
seconds of computing. It prints when each job ends.
"""

import json
import sys

import simgrid

case, ends = json.load(sys.stdin), {}
plain_sharing = ["network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0"]
engine = simgrid.Engine(["round", "--log=root.thres:error", *(f"--cfg={setting}" for setting in plain_sharing)])
zone = simgrid.NetZone.create_full_zone("fleet")
parties = range(len(case["up"]))
hosts = [zone.create_host(f"host-{party}", 1.0).seal() for party in parties]
up, down = (
    [zone.create_link(f"{way}-{party}", case[way][party]).seal() for party in parties] for way in ("up", "down")
)
for a, b in {tuple(step[:2]) for job in case["jobs"] for step in job if isinstance(step, list)}:
    route = [simgrid.LinkInRoute(up[a]), simgrid.LinkInRoute(down[b])]
    zone.add_route(hosts[a].netpoint, hosts[b].netpoint, None, None, route, False)
zone.seal()


def work(number):
    for step in case["jobs"][number]:
        if isinstance(step, list):
            a, b, size = step
            simgrid.this_actor.sleep_for(case["latency"][a] + case["latency"][b])
            simgrid.Comm.sendto(hosts[a], hosts[b], size)
        else:
            simgrid.this_actor.sleep_for(step)
    ends[number] = simgrid.Engine.clock


for number in range(len(case["jobs"])):
    simgrid.Actor.create(f"job-{number}", hosts[0], work, number)
engine.run()
print(json.dumps([ends[number] for number in sorted(ends)]))
