"""Who answers a question at a client: the app itself, or the strategy's turn."""

from collections.abc import Mapping
from typing import Any

from fedflower.base.errors import InputError
from fedflower.client.ridge_answers import RidgeAnswers
from fedflower.client.site_images import SiteImages
from fedflower.client.visit import Visit
from fedflower.protocol import ridge, survey


def answer_to(question: str, visit: Visit) -> Mapping[str, Any]:
    config, is_ridges = visit.run.job.config, question in ridge.QUESTIONS
    if config.dp_level != "none" and not (config.is_ridge and config.dp_level == "image" and is_ridges):
        raise InputError("In a private run, a client answers no question.")
    if question.startswith(survey.PREFIX):
        from fedflower.client.survey_answers import ANSWERS  # late, since no ordinary run needs its libraries

        return ANSWERS[question](SiteImages(visit))
    return (RidgeAnswers(visit) if is_ridges else visit).answer(question)
