"""An audit in sentences and tables."""

from fedflower.audit.findings import FEWEST_TO_SCORE, Audit
from fedflower.base.text import counted, first_few, printable
from fedflower.report.table import Cell, Column, Table, count

_LEAST_AGREEMENT = 0.7
_FAR = 0.1
_MOST_NAMED = 5


def site_name(name: str) -> str:
    return "client " * name.isdecimal() + printable(name)


def audit_sentences(audit: Audit) -> list[str]:
    return [*_copies(audit), *_labels(audit), *_small_classes(audit), *_distances(audit)]


def site_table(audit: Audit) -> Table:
    columns = [
        Column("Site", "site"),
        Column("Images", "images", count),
        Column("Classes", "classes", count),
        Column("Copies", "copies", count),
        Column("Doubted labels", "likely_mislabelled", count),
        Column("Distance", "distance", "{:.2f}".format),
        Column("Too small to score", "too_small_to_score"),
    ]
    rows: list[list[Cell]] = [
        [
            printable(site.name),
            sum(site.images.values()),
            sum(map(bool, site.images.values())),
            site.copies,
            site.likely_mislabelled,
            site.distance,
            first_few(map(printable, site.too_small_to_score), _MOST_NAMED) or None,
        ]
        for site in audit.sites
    ]
    caption = (
        "Copies repeat another image of the same site. The distance is 0 where a site's images look like the others'."
    )
    return Table(columns, rows, caption)


def class_table(audit: Audit) -> Table:
    """Whichever there are more of, sites or classes, go down the page."""
    sites, classes = [printable(site.name) for site in audit.sites], list(map(printable, audit.classes))
    counts = [[site.images[name] for name in audit.classes] for site in audit.sites]
    corner, down, across = "Site", sites, classes
    if len(classes) > max(len(sites), 12):
        corner, down, across, counts = "Class", classes, sites, list(map(list, zip(*counts, strict=True)))
    columns = [Column(corner, corner), *(Column(name, name, count) for name in across)]
    return Table(columns, [[name, *row] for name, row in zip(down, counts, strict=True)], "Images by class.")


def _copies(audit: Audit) -> list[str]:
    found, sentences = [], []
    if copies := sum(site.copies for site in audit.sites):
        found.append(f"{counted(copies, 'image')} repeating another of the same site")
    if audit.leaked_test_images:
        found.append(
            f"a training picture in {counted(audit.leaked_test_images, 'test image')}, which flatters the scores"
        )
    if audit.duplicates and not found:
        found.append(f"{counted(len(audit.duplicates), 'picture')} more than once")
    if found or not audit.shared_pictures:
        sentences.append(f"The audit finds {', and '.join(found) or 'no picture twice'}.")
    if audit.shared_pictures:
        least = "at least " * audit.on_devices
        pairs = (f"{' and '.join(map(site_name, s.sites))} ({least}{s.pictures:,})" for s in audit.shared_pictures)
        sentences.append(f"These sites share pictures, so their unseen scores flatter: {first_few(pairs, 4, '; ')}.")
    return sentences


def _labels(audit: Audit) -> list[str]:
    if audit.agreement is None:
        return ["The labels were not checked, since on devices that needs a pretrained model and 3 images of a class."]
    if audit.agreement < _LEAST_AGREEMENT:
        return [
            f"A head on {printable(audit.model)} confirms only {audit.agreement:.0%} of the labels, so its doubts say "
            "little about single ones."
        ]
    doubted = sorted(audit.sites, key=lambda site: -(site.likely_mislabelled or 0))
    if not (total := sum(site.likely_mislabelled or 0 for site in doubted)):
        return ["No site has a label that is likely to be wrong."]
    most = f", most of all at {site_name(doubted[0].name)} ({doubted[0].likely_mislabelled})" * (len(doubted) > 1)
    return [f"A head on {printable(audit.model)} doubts {counted(total, 'label')}{most}."]


def _small_classes(audit: Audit) -> list[str]:
    if not (sites := [site_name(site.name) for site in audit.sites if site.too_small_to_score]):
        return []
    return [
        f"Some classes have under {FEWEST_TO_SCORE} test images at {first_few(sites, _MOST_NAMED)}, too few to score."
    ]


def _distances(audit: Audit) -> list[str]:
    farthest = max(audit.sites, key=lambda site: site.distance or 0)
    if (farthest.distance or 0) < _FAR or len(audit.sites) < 3:
        return []
    return [f"The images at {site_name(farthest.name)} are least like the others'."]
