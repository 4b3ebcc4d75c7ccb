"""Giving scans their labels and patients, from a table or from their paths, and reporting what does not add up."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from octfl.common.text import counted, some, whole
from octfl.data.grouping import distinct, first, only
from octfl.data.labels.classes import ClassNames, likely_typos
from octfl.data.labels.contents import explained
from octfl.data.labels.exclusions import apply_exclusions
from octfl.data.labels.folders import label_from_folders
from octfl.data.labels.matching import RowGroup, RowIndex
from octfl.data.labels.mismatches import likely_cause, side_by_side
from octfl.data.labels.narrowing import Coverage, narrowing_cells, unread_eyes, unverifiable_rows
from octfl.data.labels.numbering import rename_patient
from octfl.data.labels.patients import Guess, settle_patients
from octfl.data.labels.subgroups import subgroups_from_files, subgroups_from_table
from octfl.data.labels.table import NoHeader, Row, Table, read_table
from octfl.data.options import Reading, Role, Unsettled
from octfl.data.records import Inventory, Scan

_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_MAX_ROWS_NAMED = 20
_STILL_USED = "Only sage and concord-fast use such scans."


def _read_table_for(scans: list[Scan], path: Path, reading: Reading) -> Table:
    """Read the table, and spell its ids as the scans do: `101` for `101.0`, and with or without the issuer."""
    try:
        table = read_table(path, reading)
    except NoHeader as error:
        raise explained(error, path, scans) from None
    known_ids = {scan.patient for scan in scans}
    meanings = defaultdict(set)
    for scan in scans:
        for other_id in scan.other_ids:
            meanings[other_id].add(scan.patient)
    for index, row in enumerate(table.rows):
        if row.patient and row.patient not in known_ids:
            patient = only(meanings.get(row.patient, ())) or whole(row.patient)
            if patient != row.patient:
                table.rows[index] = replace(row, patient=patient)
    return table


def _splits_known_patients(table: Table, inventory: Inventory, reading: Reading) -> bool:
    """Tell whether the rows for files give several ids to scans that are known to be one patient's."""
    index = RowIndex(table.rows, inventory, reading.visit_within_days)
    row_ids = defaultdict(set)
    for scan in inventory.scans:
        if scan.patient:
            row_ids[scan.patient].add(index.patient_of_path(scan))
    return len(row_ids) > 1 and any(len(ids - {None}) > 1 for ids in row_ids.values())


def _with_patient_column_tested(table: Table, inventory: Inventory, reading: Reading) -> Table:
    """Drop a column that was only guessed to give each file's patient, if the scans contradict it."""
    is_guess = "patient" in table.header.guessed and all(row.file for row in table.rows)
    if not is_guess or not _splits_known_patients(table, inventory, reading):
        return table
    note = f"'{table.roles['patient'].name}' is not the patient after all, since it differs among one patient's scans."
    return table._replace(rows=[replace(row, patient=None) for row in table.rows], note=f"{table.note} {note}")


def _row_numbers(numbers: tuple[int, ...]) -> str:
    if len(numbers) < 6:
        return " and ".join(map(str, numbers))
    return f"{numbers[0]} and {len(numbers) - 1} more"


class _TableLabeller:
    """Applies a label table to an inventory: `match`, then `label`, then the reports.

    Attributes:
        classes: The class of each label as the table writes it.
        unlisted: The scans that no row is about.
        files_lacking: The files whose eye, and whose visit, was unknown before the table was applied.
        conflicts: The number of scans that each set of disagreeing rows leaves unlabelled.
    """

    def __init__(self, inventory: Inventory, table: Table, reading: Reading) -> None:
        self.inventory = inventory
        self.table = table
        self.reading = reading
        labels = [row.label for row in table.rows if row.label]
        self.names = ClassNames(labels, reading, already_mapped=table.header.own_export)
        self.classes: dict[str | None, str | None] = {None: None}
        for row in table.rows:
            if row.label and row.label not in self.classes:
                self.classes[row.label] = self.names.of_cell(row.label, f"{inventory.table}, row {row.number}")
        self.index = RowIndex(table.rows, inventory, reading.visit_within_days)
        self.unlisted: list[Scan] = []
        self.files_lacking: dict[Role, set[str]] = {
            "eye": {scan.file for scan in inventory.scans if not scan.eye},
            "visit": {scan.file for scan in inventory.scans if not scan.visit},
        }
        self.conflicts: Counter[tuple[RowGroup, ...]] = Counter()

    def _assign_patients(self, groups_by_scan: list[list[RowGroup]]) -> None:
        """Take each scan's patient from its own rows, or else from the rows of its volume's other frames.

        Failing those, its file's own id counts, and then that of any row for its folder, and then the name of its top
        folder if the table has rows for such a patient.
        """
        scans = self.inventory.scans
        from_own_rows = [first(group.patients[0] for group in groups if group.patients) for groups in groups_by_scan]
        by_volume: dict[str | None, set[str]] = defaultdict(set)
        for scan, patient in zip(scans, from_own_rows, strict=True):
            if patient and scan.volume:
                by_volume[scan.volume].add(patient)
        in_table = {row.patient for row in self.table.rows}
        for scan, patient in zip(scans, from_own_rows, strict=True):
            given = patient or only(by_volume[scan.volume])
            if given and given not in scan.other_ids:  # an id without its issuer must not merge two patients again
                if "patient" in self.table.header.guessed and scan.patient not in in_table:
                    rename_patient(scan, given)
                scan.patient = given
            scan.patient = scan.patient or self.index.patient_of_path(scan)
            top_folder = scan.file.partition("/")[0]
            if not scan.patient and self.index.has_patient(top_folder):
                scan.patient = top_folder

    def match(self) -> None:
        """Give each scan what the table says of it besides the label, and add it to its narrowest group of rows."""
        scans = self.inventory.scans
        groups_by_scan = [self.index.by_path(scan) for scan in scans]
        self._assign_patients(groups_by_scan)
        for scan, groups in zip(scans, groups_by_scan, strict=True):
            if groups:
                scan.subset = first(group.subset for group in groups) or scan.subset
                scan.eye = scan.eye or only({eye for group in groups for eye in group.eyes})
                scan.visit = scan.visit or only(groups[0].visits)
        for scan, by_path in zip(scans, groups_by_scan, strict=True):
            groups = by_path + self.index.by_patient(scan)
            patients = {patient for group in by_path for patient in group.patients[:2]}  # two are enough to disagree
            if not groups:
                self.unlisted.append(scan)
            elif len(patients) > 1:
                self.conflicts[tuple(group for group in by_path if group.patients)] += 1
            else:
                groups[0].scans.append(scan)

    def _deciding_rows(self, groups: list[RowGroup]) -> tuple[dict[RowGroup, Row], Coverage]:
        """Choose the row that labels each group's scans. Also return the rows that disagree, with two of their scans.

        A row without a label disagrees with nothing, unless it is for the other eye.
        """
        deciding = {}
        disputed: Coverage = []
        for group in groups:
            labelled = [row for row in group.rows if row.label]
            rows = group.rows if len(group.eyes) > 1 else labelled
            if len({self.classes[row.label] for row in rows}) > 1:
                self.conflicts[(group,)] += len(group.scans)
                ends = group.scans if len(group.scans) == 1 else [group.scans[0], group.scans[-1]]
                disputed += [(row, ends) for row in labelled]
            elif rows and self.classes[rows[0].label]:
                deciding[group] = rows[0]
        return deciding, disputed

    def label(self) -> None:
        """Label the scans. A row for several of them labels nothing while any unused cell may narrow the rows."""
        inventory = self.inventory
        groups = [group for group in self.index.groups.values() if group.scans]
        deciding, disputed = self._deciding_rows(groups)
        scans_by_row: dict[Row, list[Scan]] = defaultdict(list)
        for group, row in deciding.items():
            scans_by_row[row] += group.scans
        coverage = list(scans_by_row.items())
        for finding in narrowing_cells(self.table, self.reading, coverage + disputed):
            inventory.add_problem(f"{finding.text} Until then, such rows label nothing.", **finding.options)
            inventory.unsettled.append(finding.text)
        inventory.findings += unverifiable_rows(coverage, self.files_lacking)

        for group, row in deciding.items():
            names_one_scan = row.file and len(scans_by_row[row]) == 1
            if names_one_scan or not inventory.unsettled:
                for scan in group.scans:
                    scan.label = self.classes[row.label]
                    scan.row = row.number
                    scan.inherited = group.scope
        for group in groups:
            for row in group.rows:
                inventory.scans_of_rows.setdefault((row.number, row.side), []).append(group.scans)

    def exclude(self) -> None:
        """Leave out, or mark, the scans whose rows say not to use them."""
        groups = (group for group in self.index.groups.values() if group.scans)
        written = (({row.label for row in group.rows if row.label}, group.scans) for group in groups)
        apply_exclusions(self.inventory, self.names, written)

    def _report_unused_rows(self) -> None:
        inventory = self.inventory
        if not self.table.rows and self.table.header.from_redcap:
            return
        used = {row.number for group in self.index.groups.values() for row in group.rows}
        unused = [row for row in self.table.rows if row.number not in used]
        cause = likely_cause(self.table, unused, inventory.scans, self.unlisted) if unused else None
        hint = f" {cause.text}" if cause else ""
        options = cause.options if cause else {}
        if not used:
            raise Unsettled(
                f"No row of {inventory.table} names a scan in {inventory.folder}. "
                f"{side_by_side(unused, inventory.scans)} Give each file's path from that folder, or each patient's "
                f"id as the scans have it.{hint}",
                **options,
            )
        for row in unused:
            refused = row.number in self.index.rows_of_refused_files
            inventory.unused_rows[row.number] = "its file was refused" if refused else "it names no scan"
        unmatched = sorted({row.number for row in unused} - self.index.rows_of_refused_files)
        if unmatched:
            inventory.add_problem(
                f"{counted(len(unmatched), 'row')} of the table matched no scan (rows "
                f"{some(unmatched, _MAX_ROWS_NAMED)}). {side_by_side(unused, self.unlisted or inventory.scans)} "
                f"Correct the file, frame, patient, eye or date, or remove the row.{hint}",
                **options,
            )

    def _report_conflicts(self) -> None:
        row_sets = []
        for groups in self.conflicts:
            numbers = sorted({row.number for group in groups for row in group.rows})
            row_sets.append(tuple(numbers))
            self.inventory.unused_rows |= dict.fromkeys(numbers, "it disagrees with another row")
        shown = some([_row_numbers(numbers) for numbers in distinct(row_sets)], _MAX_ROWS_NAMED)
        self.inventory.add_problem(
            f"{counted(self.conflicts.total(), 'scan')} had rows that disagree, and so no label (rows {shown}). Keep "
            "one row for each."
        )

    def report_rows(self) -> None:
        """Report rows that find no scan or disagree, scans without a row, and damaged patient ids."""
        self._report_unused_rows()
        if self.unlisted and "label" in self.table.roles:
            files = distinct(scan.file for scan in self.unlisted)
            self.inventory.add_problem(
                f"{counted(len(self.unlisted), 'scan')} had no row in the table, and so no label: {some(files)}. "
                f"{_STILL_USED} To label them, add rows."
            )
        if self.conflicts:
            self._report_conflicts()
        if not self.inventory.unsettled:
            self.inventory.findings += unread_eyes(self.table)
        rounded = [row.number for row in self.table.rows if _SCIENTIFIC_NOTATION.fullmatch(row.patient or "")]
        if rounded:
            self.inventory.add_problem(
                f"A spreadsheet has rounded the patient ids in rows {some(rounded)} (as in 1.23E+11), which can "
                "merge patients. Format that column as text and enter them again."
            )

    def report_classes(self) -> None:
        """Report the labels that may be no classes."""
        inventory = self.inventory
        self.names.report(inventory)
        label_columns = [self.table.roles["label"], *self.table.header.by_eye.values()]
        missing = sorted({code for column in label_columns for code in column.missing_codes})
        if missing:
            inventory.add_problem(
                f"These labels are taken for REDCap's missing-data codes, so their scans have no label: "
                f"{some(missing, 10)}. In the reading options, map each to null under 'spellings', or list it under "
                "'classes'.",
                spellings=dict.fromkeys(missing),
            )
        if not any(row.label for row in self.table.rows):
            inventory.add_problem(
                f"The table's label column is empty. {_STILL_USED} To label them, fill it in, or name another column "
                "under 'columns'."
            )
        if self.reading.classes is not None:
            return
        counts = inventory.class_counts()
        codes = [name for name in counts if name.isdigit() and not self.names.is_listed(name)]
        if codes and self.table.header.from_redcap:
            inventory.add_problem(
                f"The classes {some(codes)} are REDCap's codes. To give them their names, put the project's data "
                "dictionary beside the table, or map them under 'spellings' in the reading options."
            )
        for typo, meant in likely_typos(counts).items():
            rows = sorted({scan.row or 0 for scan in inventory.scans if scan.label == typo})
            inventory.add_problem(
                f"'{typo}' (rows {some(rows)}) counts as a class of its own, but may be a slip for '{meant}'. Correct "
                "it, or list the true classes under 'classes' in the reading options.",
                spellings={typo: meant},
            )


def _label_from_table(inventory: Inventory, table: Table, reading: Reading) -> None:
    inventory.notes.append(table.note)
    labeller = _TableLabeller(inventory, table, reading)
    labeller.match()
    subgroups_from_table(
        table, inventory.scans, lambda scan: labeller.index.by_path(scan) + labeller.index.by_patient(scan)
    )
    if "label" not in table.roles:  # the table only describes the scans
        labeller.report_rows()
        label_from_folders(inventory, reading)
        return
    for scan in inventory.scans:
        scan.label = None
    labeller.label()
    eyes_from_table = sum(scan.file in labeller.files_lacking["eye"] for scan in inventory.scans if scan.eye)
    if eyes_from_table:
        inventory.notes.append(f"Only the table gives the eye of {counted(eyes_from_table, 'scan')}.")
    labeller.report_rows()
    labeller.exclude()
    labeller.report_classes()


def assign_labels(inventory: Inventory, reading: Reading, guesses: dict[str, Guess]) -> None:
    """Fill in each scan's label, and what the table adds about it. `guesses` are the patients taken from names."""
    patients_in_table = set()
    if inventory.table:
        table = _read_table_for(inventory.scans, inventory.table, reading)
        table = _with_patient_column_tested(table, inventory, reading)
        _label_from_table(inventory, table, reading)
        patients_in_table = {row.patient for row in table.rows if row.patient}
    else:
        label_from_folders(inventory, reading)
    inherited = Counter(scan.inherited for scan in inventory.scans if scan.label and scan.inherited)
    for scope, count in inherited.items():
        inventory.notes.append(f"{counted(count, 'scan')} inherited the label of a whole {scope}.")
    subgroups_from_files(inventory, reading.subgroups)
    settle_patients(inventory, guesses, patients_in_table, reading.id_level)
