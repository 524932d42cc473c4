"""A gate's result as JUnit XML. Only a case that was judged and passed shows as a pass."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tokenrig.gate.render import words
from tokenrig.gate.render.terminal import plain_details
from tokenrig.gate.results import FAILURES, PASSES, UNANSWERED, CaseResult, GateResult
from tokenrig.report.figures import SIMULATED
from tokenrig.report.text import clean

_NOT_XML = re.compile("[\ufffe\uffff]")  # all that `clean` leaves and XML forbids


def junit(result: GateResult) -> bytes:
    name = clean(result.suite)
    root = Element("testsuites", name="tokenrig gate")
    suite = SubElement(root, "testsuite", name=name)
    properties = SubElement(suite, "properties")
    facts = {"simulated": str(result.simulated).lower(), "commit": result.commit, "verdict": result.verdict.text}
    for key, value in facts.items():
        if value:
            SubElement(properties, "property", name=key, value=clean(value))
    cases = list(result.cases)
    if result.fails_outside_its_cases:  # the report must not be all green
        cases.append(CaseResult(name="(the gate)", outcome="inconclusive", reason=result.verdict.text))
    suite.extend(_testcase(case, name, result.simulated) for case in cases)
    if result.waiver_notes:
        SubElement(suite, "system-out").text = "\n".join(map(words.waiver_line, result.waiver_notes))

    totals = {"tests": str(len(cases)), "time": f"{sum(case.duration_s for case in cases):.3f}"}
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suite.attrib |= totals
    root.attrib |= totals | {key: suite.attrib[key] for key in ("failures", "errors")}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{_NOT_XML.sub("", tostring(root, "unicode"))}\n'.encode()


def _testcase(case: CaseResult, suite: str, simulated: bool) -> Element:
    element = Element("testcase", classname=suite, name=clean(case.name), time=f"{case.duration_s:.3f}")
    heading = [f"SIMULATED: {SIMULATED}"] * simulated + ([f"Test id: {clean(case.test_id)}"] if case.test_id else [])
    details = "\n".join([*heading, plain_details(case)])
    if case.outcome in FAILURES + UNANSWERED:
        tag = "failure" if case.outcome in FAILURES else "error"
        SubElement(element, tag, type=case.outcome, message=words.headline(case)).text = details
        return element
    if case.outcome not in PASSES:
        SubElement(element, "skipped", message=words.headline(case))
    SubElement(element, "system-out").text = details
    return element
