"""An outcome as JUnit XML."""

from collections import Counter
from xml.etree import ElementTree

from dtypesweep.jobs.records import Outcome
from dtypesweep.report.render import printable
from dtypesweep.report.view import ending


def junit(report: Outcome) -> str:
    suite = ElementTree.Element("testsuite", name="dtypesweep check")
    facts = [*(report.device or {}).items(), *report.versions.items()]
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in [*facts, *(("warning", text) for text in report.warnings)]:
        ElementTree.SubElement(properties, "property", name=name, value=printable(str(value)))
    tags = {"fail": "failure", "error": "error", "skip": "skipped"}
    cases = [(f"{r.target}.{r.op}", r.name, tags.get(r.status), r.message) for r in report.results]
    if report.backend is None:
        cases += [(skip.backend, "available", "skipped", skip.reason) for skip in report.skipped]
    cases += [("run", "complete", "error", message) for message in ending(report)]
    for group, name, tag, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=printable(name))
        if tag:
            ElementTree.SubElement(case, tag, message=printable(message or ""))
    counts = Counter(tag for _, _, tag, _ in cases)
    totals = {"failures": counts["failure"], "errors": counts["error"], "tests": len(cases)}
    suite.attrib |= {k: str(v) for k, v in (totals | {"skipped": counts["skipped"]}).items()}
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode", xml_declaration=True) + "\n"
