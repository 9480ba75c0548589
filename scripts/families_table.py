"""Prints the table of families and bridges in docs/tested.md, from the results of tests/e2e/test_families.py.

    python scripts/families_table.py RESULTS.xml...

Each file is one that pytest's --junitxml has written. Where several hold the same case, the last counts.
"""

import sys
from collections import defaultdict
from xml.etree import ElementTree

BRIDGES = {"single-copy": "Single-copy", "lora-single-copy": "LoRA, shared", "lora": "LoRA", "broadcast": "Broadcast"}
Result = dict[str, str]


def read_results(paths: list[str]) -> dict[tuple[str, str, str], dict[str, Result]]:
    """By engine, dtype and family, and then by bridge."""
    results: dict[tuple[str, str, str], dict[str, Result]] = defaultdict(dict)
    for case in (case for path in paths for case in ElementTree.parse(path).iter("testcase")):
        found = {each.attrib["name"]: each.attrib["value"] for each in case.iter("property")}
        failed = any(each.tag in ("failure", "error") for each in case)
        if "bridge" in found:
            found["outcome"] = "**Failed**" if failed else found.get("proviso", "Yes") if "gap" in found else "Refused"
            results[found["engine"], found["dtype"], found["family"]][found["bridge"]] = found
        elif failed:
            sys.exit(f"{case.attrib['name']} failed without a result.")
    return results


def main(paths: list[str]) -> None:
    """Families that fared alike share a row."""
    rows: dict[tuple[str, ...], dict[str, dict[str, Result]]] = defaultdict(dict)
    for (engine, dtype, family), by_bridge in sorted(read_results(paths).items()):
        outcomes = (by_bridge.get(each, {}).get("outcome", "Not run") for each in BRIDGES)
        rows[engine, dtype, *outcomes][family] = by_bridge
    titles = ["Engine", "Families", "dtype", *BRIDGES.values(), "Largest gap", "Least gap to the base"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for (engine, *cells), families in rows.items():
        measured = [each for by_bridge in families.values() for each in by_bridge.values() if "gap" in each]
        figures = [
            f"{pick(float(each[name]) for each in measured):.2g}" if measured else ""
            for pick, name in ((max, "gap"), (min, "from_base"))
        ]
        print(f"| {' | '.join([engine, ', '.join(f'`{each}`' for each in families), *cells, *figures])} |")


if __name__ == "__main__":
    main(sys.argv[1:])
