"""The pages of `recommend` and `audit`. Where the images are on this machine, they show the doubtful ones."""

import base64
import io
from collections.abc import Callable
from functools import cache
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from PIL import Image

from fedflower.audit.findings import LIKELY, Audit
from fedflower.data import Dataset
from fedflower.data.cache import image_names
from fedflower.report.audit_summary import audit_sentences, class_table, site_table
from fedflower.report.page import GRID_MACRO, STYLE
from fedflower.report.recommendation import RUNS_FOLDER, Recommendation

PAGE_FILE = "report.html"
_MOST_SUSPECTS, _MOST_DUPLICATES, _MOST_COPIES, _SIDE = 36, 12, 4, 128

_PICTURES_STYLE = """
.answer .scroll { margin: 1rem 0; }
.answer .scroll + p { margin-top: 1rem; }
.answer pre { margin-bottom: .6rem; }
.sites tbody tr:last-child { font-weight: 600; }
.pictures { display: flex; flex-wrap: wrap; gap: 1rem; margin-bottom: 1.5rem; }
.pictures figure { width: 8rem; font-size: .8rem; line-height: 1.3; overflow-wrap: anywhere; }
.pictures img { width: 8rem; height: 8rem; margin-bottom: .3rem; border: 1px solid var(--rule); }
.pictures small { display: block; color: var(--muted); }
.pictures .pictures { gap: .3rem; margin: 0 1rem 0 0; }
"""

_TEMPLATE = """\
{% macro picture(file) %}
<figure><img alt="" src="{{ thumbnail(file) }}">
<figcaption>{{ caller() }}<small title="{{ file }}">{{ file | short }}</small></figcaption></figure>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{{ title }}</title>
<style>{{ style | safe }}</style>
</head>
<body>
<header><h1>{{ title }}</h1></header>
<main>
<div class="verdict answer">
{% if found %}
<p class="overall">{{ found.answer[0] }}</p>
<div class="sites">{{ grid(found.site_table().for_reading()) }}</div>
{% for paragraph in found.answer[1:] %}<p>{{ paragraph }}</p>{% endfor %}
{% for sentence, command in found.commands %}<p>{{ sentence }}</p><pre>{{ command }}</pre>{% endfor %}
{% else %}
{% for sentence in sentences %}<p>{{ sentence }}</p>{% endfor %}
{% endif %}
</div>
<section id="sites">
<h2>The sites' images</h2>
{% for table in tables %}{{ grid(table.for_reading()) }}{% endfor %}
{% if audit.on_devices %}
<p>Only counts have left the devices. Each keeps the list of its own copies and doubtful labels,
and its log says where.</p>
{% endif %}
{% if suspects %}
<h3>Labels to look at</h3>
<p class="caption">The {{ suspects | length }} labels that a head on {{ audit.model }} doubts most, without having seen
these images. Some are only hard to tell. audit.json lists all {{ audit.suspect_labels | length }}
that it does not confirm.</p>
<div class="pictures">
{% for each in suspects %}
{% call picture(each.file) %}Labelled <b>{{ each.label }}</b>, looks like <b>{{ each.suggested }}</b>
<small>{{ each.site }}</small>{% endcall %}
{% endfor %}
</div>
{% endif %}
{% if duplicates %}
<h3>Pictures that occur more than once</h3>
<p class="caption">These are {{ duplicates | length }} of the {{ audit.duplicates | length }} in audit.json.</p>
<div class="pictures">
{% for files in duplicates %}
<div class="pictures">{% for file in files %}{% call picture(file) %}{% endcall %}{% endfor %}</div>
{% endfor %}
</div>
{% endif %}
</section>
{% if found %}
<section id="search">
<h2>What was tried</h2>
{{ grid(found.trial_table().for_reading()) }}
{% if found.theory %}<p>{{ found.theory | join(" ") }}</p>{% endif %}
<p><a href="{{ runs }}">The report of the confirming runs</a> has the scores by class, the curves and the cost.
The model that was scored is in <code>{{ found.trained_model }}</code>{{ ", on the server" if audit.on_devices }}.</p>
</section>
{% endif %}
</main>
<footer>Written by fedflower.{{ " This page holds some of your images." if suspects or duplicates }}</footer>
</body>
</html>
"""


def audit_page(audit: Audit, dataset: Dataset | None) -> bytes:
    return _page("Audit of the images", None, audit, dataset)


def answer_page(found: Recommendation, audit: Audit, dataset: Dataset | None) -> bytes:
    return _page("Does federating pay?", found, audit, dataset)


def _page(title: str, found: Recommendation | None, audit: Audit, dataset: Dataset | None) -> bytes:
    environment = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    environment.filters["short"] = lambda file: "/".join(Path(file).parts[-3:]).rpartition(", ")[2]
    page = environment.from_string(GRID_MACRO + _TEMPLATE).render(
        title=title,
        found=found,
        audit=audit,
        sentences=audit_sentences(audit),
        tables=[site_table(audit), class_table(audit)],
        suspects=[each for each in audit.suspect_labels[:_MOST_SUSPECTS] if each.doubt >= LIKELY],
        duplicates=[files[:_MOST_COPIES] for files in audit.duplicates[:_MOST_DUPLICATES]],
        thumbnail=_thumbnails(dataset),
        runs=f"{RUNS_FOLDER}/{PAGE_FILE}",
        style=STYLE + _PICTURES_STYLE,
    )
    return page.encode(errors="replace")  # a file's name need not be valid Unicode


def _thumbnails(dataset: Dataset | None) -> Callable[[str], str]:
    @cache
    def places() -> dict[str, tuple[str, int]]:
        assert dataset is not None
        return {name: (part, row) for part in ("train", "test") for row, name in enumerate(image_names(dataset, part))}

    def thumbnail(file: str) -> str:
        part, row = places()[file]
        image, stream = Image.fromarray(getattr(dataset, part).images[row]), io.BytesIO()
        image.resize((_SIDE, _SIDE), None if image.width > _SIDE else Image.Resampling.NEAREST).save(stream, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()

    return thumbnail
