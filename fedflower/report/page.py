"""The HTML page. Its template is a string, since a Flower app bundle carries only Python files."""

import base64

from jinja2 import Environment, StrictUndefined

from fedflower.report.contents import Contents

STYLE = """
:root { color-scheme: light; --ink: #1d2733; --muted: #5b6775; --rule: #e3e7ec; --accent: #1f5fa8; }
* { box-sizing: border-box; }
body { max-width: 74rem; margin: 0 auto; padding: clamp(1.5rem, 5vw, 3.5rem) clamp(1rem, 4vw, 2.5rem);
  font: 1rem/1.55 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif; color: var(--ink); background: white;
  overflow-wrap: break-word; -webkit-text-size-adjust: 100%; }
h1, h2, .overall, .headline dd { font-family: Charter, "Bitstream Charter", Cambria, Georgia, serif; }
h1 { font-size: clamp(1.7rem, 5vw, 2.5rem); line-height: 1.15; margin: 0 0 .4rem; }
h2 { font-size: 1.5rem; margin: 3rem 0 1rem; padding-top: 1rem; border-top: 1px solid var(--rule); }
h3 { font-size: 1rem; margin: 0; }
header p { margin: 0; }
header p, .caption, footer, dt { color: var(--muted); }
.caption, footer { font-size: .875rem; }
.caption { margin: .1rem 0 .6rem; max-width: 62rem; }
footer { margin-top: 3rem; }
nav { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; margin-top: .8rem; }
a, summary { color: var(--accent); text-decoration: none; cursor: pointer; }
a:hover { text-decoration: underline; }
.headline { display: flex; flex-wrap: wrap; gap: 1rem 3rem; margin: 2rem 0 0; }
.headline dt { font-size: .875rem; }
.headline dd { margin: 0; font-size: 1.9rem; line-height: 1.2; }
.verdict, .notes { margin: 1.75rem 0 0; padding: 1rem 1.25rem; border-left: 3px solid; }
.verdict { background: #f3f7fc; border-color: var(--accent); }
.notes { background: #fdf8ec; border-color: #c99400; font-size: .93rem; }
.notes p { margin: .3rem 0; }
.overall { font-size: 1.3rem; line-height: 1.35; margin: 0 0 .6rem; }
.verdict ul { margin: .5rem 0 .8rem; padding-left: 1.1rem; font-size: .95rem; }
.verdict li { margin: .3rem 0; }
.answer p { margin: 0 0 .6rem; max-width: 62rem; }
pre { margin: 0; padding: .6rem .8rem; background: white; font-size: .85rem; white-space: pre-wrap; user-select: all; }
.statements { max-width: 62rem; }
.statements dt { margin-top: .7rem; font-weight: 600; color: var(--ink); }
.statements dd { margin: 0; }
.scroll { overflow-x: auto; margin-bottom: 2rem; }
.scroll:has(+ .charts:not(:has(figure))) { margin-bottom: 0; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; min-width: min(100%, 40rem); }
th, td { padding: .35rem .75rem; text-align: right; border-bottom: 1px solid var(--rule); }
th { vertical-align: bottom; font-weight: 600; line-height: 1.25; border-color: var(--ink); }
td { white-space: nowrap; vertical-align: top; }
.text { text-align: left; white-space: normal; min-width: 7.5rem; max-width: 28rem; }
th:first-child, td:first-child { padding-left: 0; }
tbody tr:hover { background: #f6f8fa; }
.charts, .panels { display: grid; gap: 2rem 1.5rem; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 19rem), 1fr)); }
.panels { row-gap: .8rem; grid-template-columns: repeat(auto-fit, minmax(min(100%, 19rem), 1fr)); }
.charts:not(:has(.wide)):has(> :is(:nth-child(1), :nth-child(2), :nth-child(4)):last-child) {
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr)); }
figure { margin: 0; min-width: 0; break-inside: avoid; }
figure.single { display: grid; grid-row: span 2; grid-template-rows: subgrid; row-gap: 0; }
figure.wide { grid-column: 1 / -1; }
img { display: block; width: 100%; height: auto; }
.borrowed img { width: auto; max-width: 100%; max-height: 40rem; margin-bottom: 1rem; }
details { margin: .6rem 0; }
.facts { columns: 19rem; column-gap: 2.5rem; font-size: .875rem; }
.facts div { display: flex; justify-content: space-between; gap: 1rem; padding: .2rem 0; break-inside: avoid;
  border-bottom: 1px solid var(--rule); }
.facts dt { flex: none; }
.facts dd { margin: 0; min-width: 0; text-align: right; }
"""

GRID_MACRO = """\
{% macro grid(table) %}
<p class="caption">{{ table.caption }}</p>
<div class="scroll"><table>
<thead><tr>
{% for column in table.columns %}<th{{ ' class=text' if column.is_text }}>{{ column.heading }}</th>{% endfor %}
</tr></thead>
<tbody>
{% for row in table.text_rows %}
<tr>{% for cell in row %}<td{{ ' class=text' if table.columns[loop.index0].is_text }}>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody></table></div>
{% endmacro %}
"""

_TEMPLATE = """\
{% macro facts(values, kind) %}
<dl class="{{ kind }}">
{% for name, value in values.items() %}<div><dt>{{ name }}</dt><dd>{{ value }}</dd></div>{% endfor %}
</dl>
{% endmacro %}
{% macro figure(chart, kind, layout) %}
<figure class="{{ kind }}">
<figcaption><h3>{{ chart.title }}</h3><p class="caption">{{ chart.caption }}</p></figcaption>
<div class="{{ layout }}">
{% for panel in chart.panels %}<img alt="{{ chart.title }}" src="{{ panel | data_url }}">{% endfor %}
</div>
</figure>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{{ report.title }}</title>
<style>{{ style | safe }}</style>
</head>
<body>
<header>
<h1>{{ report.title }}</h1>
<p>{{ report.subtitle }}</p>
<nav>{% for section in sections %}<a href="#{{ section.title | lower }}">{{ section.title }}</a>{% endfor %}</nav>
</header>
<main>
{% if report.headline %}{{ facts(report.headline, "headline") }}{% endif %}
{% if report.verdicts %}
<div class="verdict">
<p class="overall">{{ report.verdicts[-1] }}</p>
<details{{ " open" if report.verdicts | length <= 9 }}><summary>Each comparison</summary>
<ul>{% for sentence in report.verdicts[:-1] %}<li>{{ sentence }}</li>{% endfor %}</ul>
</details>
<p class="caption">Each seed gives one difference on the test images, with the last model or the one that validation
chose. A side is ahead where the 95% interval of the mean difference leaves out zero.
{% if "bandwidth" in report.verdicts[0] %}At matched bandwidth, FedAvg's server serves about as many clients per round
as a gossip client has neighbours.{% endif %}</p>
</div>
{% endif %}
{% if report.notes %}<div class="notes">{% for note in report.notes %}<p>{{ note }}</p>{% endfor %}</div>{% endif %}
{% for section in sections %}
<section id="{{ section.title | lower }}">
<h2>{{ section.title }}</h2>
{% for table in section.tables.values() if table.rows %}
{% if table.rows | length > 20 %}
<details{{ " open" if section is sameas sections[0] and loop.first }}>
<summary>Table of {{ table.rows | length }} rows</summary>{{ grid(table.for_reading()) }}</details>
{% else %}{{ grid(table.for_reading()) }}{% endif %}
{% endfor %}
{% if section.statements %}{{ facts(section.statements, "statements") }}{% endif %}
<div class="charts">
{% for chart in section.charts.values() if chart %}
{{ figure(chart, "wide", "panels") if chart.panels | length > 1 else figure(chart, "single", "panel") }}
{% endfor %}
{% for chart in section.borrowed %}{{ figure(chart, "wide", "borrowed") }}{% endfor %}
</div>
</section>
{% endfor %}
<details><summary>Settings that all runs share</summary>{{ facts(report.settings, "facts") }}</details>
<details><summary>Data, hardware and versions</summary>{{ facts(report.environment, "facts") }}</details>
</main>
<footer>Written by fedflower. The folder “report” beside this file has the figures as PNG and PDF, and the tables as
CSV and LaTeX.</footer>
</body>
</html>
"""


def render_page(contents: Contents) -> str:
    environment = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    environment.filters["data_url"] = _data_url
    sections = [
        section
        for section in contents.sections
        if section.statements
        or section.borrowed
        or any(section.charts.values())
        or any(table.rows for table in section.tables.values())
    ]
    return environment.from_string(GRID_MACRO + _TEMPLATE).render(report=contents, sections=sections, style=STYLE)


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
