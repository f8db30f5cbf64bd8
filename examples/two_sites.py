"""A topology of your own: two sites, each fully connected, with one link between them. From this folder:

fedflower run --set strategy=gossip --set topology=two_sites:two_sites
"""

import networkx as nx


def two_sites(num_clients: int) -> nx.Graph:
    half = num_clients // 2
    graph = nx.disjoint_union(nx.complete_graph(half), nx.complete_graph(num_clients - half))
    graph.add_edge(0, half)
    return graph
