"""Who answers a question at a client: the app itself, or the strategy's turn."""

from collections.abc import Mapping
from typing import Any

from fedflower.base.errors import InputError, ProtocolError
from fedflower.blind.statements import digest_of_arrays
from fedflower.client.blind_answers import BlindAnswers, journal_of
from fedflower.client.ridge_answers import RidgeAnswers
from fedflower.client.site_images import SiteImages
from fedflower.client.visit import Visit
from fedflower.protocol import blind, ridge, survey


def answer_to(question: str, visit: Visit) -> Mapping[str, Any]:
    job, is_ridges = visit.run.job, question in ridge.QUESTIONS
    config, is_blinds = job.config, job.is_blind and question in (*blind.STEPS, blind.TRAIN)
    if config.dp_level != "none" and not (is_blinds or (config.is_ridge and config.dp_level == "image" and is_ridges)):
        raise InputError("In a private run, a client answers no question.")
    if job.is_blind and not is_blinds and visit.server_round != 1:
        raise ProtocolError("it answers that question only in a run's first round")  # and so only once
    if job.is_blind and question == survey.EXAMINE:
        # The answer is a function of the site's own sums, and of totals that it cannot check.
        with journal_of(visit) as journal:
            journal.once(question, digest_of_arrays(SiteImages(visit).given), dict)
    if question.startswith(survey.PREFIX):
        from fedflower.client.survey_answers import ANSWERS  # late, since no ordinary run needs its libraries

        return ANSWERS[question](SiteImages(visit))
    if not job.is_blind:
        return (RidgeAnswers(visit) if is_ridges else visit).answer(question)
    if not (is_blinds or is_ridges):
        raise InputError("In a hidden run, a client answers no such question.")
    return BlindAnswers(visit, lambda: RidgeAnswers(visit).answer(question)).answer(question)
