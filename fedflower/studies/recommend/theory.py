"""What the stability theory says of the modes, beside what the trials showed."""

from collections import defaultdict
from collections.abc import Sequence

from fedflower.base.text import counted
from fedflower.studies.recommend.trials import Result
from fedflower.theory import best_participation


def theory_sentences(tried: Sequence[Result]) -> list[str]:
    """There are none where nothing was trained in rounds."""
    alike = defaultdict[tuple[object, ...], list[Result]](list)
    for result in (result for result in tried if not result.candidate.config.is_ridge):
        config = result.candidate.config
        apart_from_the_mode = config.learning_rate, config.local_epochs, config.local_steps, config.compression
        alike[config.train_only, *apart_from_the_mode].append(result)
    if not alike:
        return []
    clients = config.num_clients
    sentences = [
        f"The stability theory of the papers favours FedAvg over gossip, with about "
        f"{best_participation(clients):.0f} of {clients} sites a round. That is a scaling law, which knows nothing "
        "of links."
    ]
    best_by_mode: dict[str, float] = {}
    for result in max(alike.values(), key=len):
        traits = result.candidate.config.traits
        count = int(result.candidate.config.deciding_settings().get("clients-per-round", 0))
        mode = "gossip" if traits.uses_graph else f"{counted(count, 'site')} a round" if count else traits.label
        if result.score is not None and result.metric != "loss":
            best_by_mode[mode] = max(result.score, best_by_mode.get(mode, 0))
    if len(best_by_mode) > 1:
        scores = ", ".join(f"{score:.1%} with {mode}" for mode, score in best_by_mode.items())
        sentences.append(f"In short trials that differed only in that, the validation scores were {scores}.")
    return sentences
