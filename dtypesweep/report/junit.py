"""A view as JUnit XML."""

from collections import Counter
from xml.etree import ElementTree

from dtypesweep.report.notes import ending
from dtypesweep.report.render import printable
from dtypesweep.report.view import TestCase, View

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}


def junit(view: View) -> str:
    outcome = view.outcome
    suite = ElementTree.Element("testsuite", name=f"dtypesweep {view.command}")
    facts = [*(view.properties | outcome.versions).items()]
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in [*facts, *(("warning", text) for text in outcome.warnings)]:
        ElementTree.SubElement(properties, "property", name=name, value=printable(str(value)))
    cases = view.cases + [TestCase("run", "complete", "error", text) for text in ending(outcome)]
    for case in cases:
        names = {"classname": printable(case.group), "name": printable(case.name)}
        element = ElementTree.SubElement(suite, "testcase", names, time=f"{case.seconds or 0:.6f}")
        if tag := _TAGS.get(case.status):
            ElementTree.SubElement(element, tag, message=printable(case.message or ""))
    counts = Counter(case.status for case in cases)
    totals = {"failures": counts["fail"], "errors": counts["error"], "tests": len(cases)}
    suite.attrib |= {k: str(v) for k, v in (totals | {"skipped": counts["skip"]}).items()}
    suite.set("time", f"{sum(case.seconds or 0 for case in cases):.6f}")
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode", xml_declaration=True) + "\n"
