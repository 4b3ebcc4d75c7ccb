"""Collecting a folder's scans from its files' contents, where files bear on one another: copies, lists and series."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from octfl.common.text import counted, some
from octfl.data.cache.contents import BAD_LIST, Content
from octfl.data.options import Reading
from octfl.data.readers.frame import Metadata, matches
from octfl.data.records import BAND, SIDE, Inventory, LeftOut, Scan

_CIRCLE = "a circle scan, as is made round the optic disc, and no macular B-scan; 'load_circle_scans' keeps it"
_ELSEWHERE = re.compile(
    r"\b(optic dis[ck]|optic nerve|dis[ck]|onh|rnfl|anterior|cornea|angle|pachymetry)\b", re.IGNORECASE
)


def _folder(file: str) -> str:
    return file[: file.rfind("/") + 1]


def _loose(file: str) -> str:
    return unicodedata.normalize("NFC", file).casefold()


def _is_picture(content: Content) -> bool:
    return content.runs == [(1, Metadata())]


def _usable(inventory: Inventory, contents: Mapping[str, Content]) -> dict[str, Content]:
    """Select the files that hold frames or list them, each DICOM object once."""
    copies = defaultdict(list)
    for file, content in contents.items():
        if content.runs and content.runs[0][1].uid:
            copies[content.runs[0][1].uid].append(file)
    left_out = {file: LeftOut(file, c.reason, c.refused) for file, c in contents.items() if c.reason}
    if broken := {_folder(file): file for file, item in left_out.items() if item.reason.startswith(BAD_LIST)}:
        for file, content in contents.items():
            if _folder(file) in broken and _is_picture(content):
                reason = f"only {broken[_folder(file)]} could tell whether it is a B-scan; export the folder again"
                left_out[file] = LeftOut(file, reason, refused=True)
    for first, *others in copies.values():
        if any(contents[other].pixel_hashes != contents[first].pixel_hashes for other in others):
            reason = f"{some([first, *others])} share one DICOM UID but differ in their pixels; export them again"
            left_out |= {file: LeftOut(file, reason, refused=True) for file in (first, *others)}
        else:
            left_out |= {file: LeftOut(file, f"a copy of {first}, with the same DICOM UID") for file in others}
            if len({_folder(file).partition("/")[0] for file in (first, *others)}) > 1 and not inventory.table:
                remark = "have a copy in another top folder, whose label is not used. Keep the copy in the right one"
                inventory.remarks.setdefault(first, []).append(remark)
    inventory.left_out += left_out.values()
    return {file: content for file, content in contents.items() if file not in left_out}


def _series(metadata: Metadata) -> tuple[str | None, str | None]:
    return metadata.series_id, metadata.patient  # an anonymiser can give everyone one series


class _Collector:
    def __init__(self, inventory: Inventory, contents: dict[str, Content]) -> None:
        self.inventory, self.contents = inventory, contents
        self.lists = {_folder(file): file for file, content in contents.items() if content.listed}
        self.pictures = {
            _loose(file): file
            for file, content in (contents.items() if self.lists else ())
            if _folder(file) in self.lists and _is_picture(content)
        }
        self.unlisted = dict.fromkeys(self.pictures.values())
        singles = [(f, _series(c.runs[0][1])) for f, c in contents.items() if len(c.pixel_hashes) == 1]
        sizes = Counter(series for _, series in singles if series[0])
        self.volumes = {series: f"{file}#series" for file, series in reversed(singles) if sizes[series] > 1}
        self.metadata: dict[tuple[str, int], Metadata] = {}

    def _scan(self, file: str, frame: int, pixel_hash: str, metadata: Metadata, volume: str | None) -> Scan:
        self.metadata[file, frame] = metadata
        return Scan(
            file,
            frame,
            pixel_hash,
            uid=metadata.uid,
            patient=metadata.patient,
            label=metadata.label,
            volume=volume,
            eye=metadata.eye,
            subset=metadata.subset,
            series=metadata.series,
            visit=metadata.visit,
            depth=metadata.depth,
            person=person if any(person := (metadata.born, metadata.sex, metadata.named)) else None,
        )

    def _listed(self, file: str, listed: list[tuple[str, Metadata]]) -> Iterator[Scan]:
        self.inventory.described_by.append(file)
        several, missing = len({metadata.series_id for _, metadata in listed}) > 1, []
        for place, (name, metadata) in enumerate(listed, 1):
            picture = self.pictures.get(_loose(_folder(file) + name))
            if picture is None:
                missing.append(name)
            elif picture in self.unlisted:
                del self.unlisted[picture]
                volume = f"{file}#{metadata.series_id}" if several else file
                scan = self._scan(picture, 1, self.contents[picture].pixel_hashes[0], metadata, volume)
                scan.listed = file, place
                yield scan
        if missing:
            self.inventory.problems.append(
                f"{file} lists {counted(len(missing), 'B-scan')} that cannot be loaded: {some(missing)}. "
                "Export the folder again."
            )

    def _frames(self, file: str, content: Content) -> Iterator[Scan]:
        if len(content.pixel_hashes) == 1:
            metadata = content.runs[0][1]
            yield self._scan(file, 1, content.pixel_hashes[0], metadata, self.volumes.get(_series(metadata)))
            return
        several = len({metadata.series_id for _, metadata in content.runs}) > 1
        for frame, (pixel_hash, metadata) in enumerate(
            zip(content.pixel_hashes, content.frame_metadata(), strict=True), 1
        ):
            volume = f"{file}#{metadata.series_id}" if several else file
            yield self._scan(file, frame, pixel_hash, metadata, None if metadata.alone else volume)

    def scans(self) -> Iterator[Scan]:
        governed = set(self.unlisted)
        for file, content in self.contents.items():
            if content.listed:
                yield from self._listed(file, content.listed)
            elif file not in governed:
                yield from self._frames(file, content)
        reason = "a localizer or other picture that the XML beside it does not list as a B-scan"
        self.inventory.left_out += [LeftOut(file, reason) for file in self.unlisted]


def _skip(inventory: Inventory, unwanted: Callable[[Scan], bool], reason: str) -> list[str]:
    """Leave some scans out, and return the file of each. The other frames of a file keep their numbers."""
    skipped = [scan.file for scan in inventory.scans if unwanted(scan)]
    inventory.scans = [scan for scan in inventory.scans if not unwanted(scan)]
    loaded = {scan.file for scan in inventory.scans}
    inventory.left_out += [LeftOut(file, reason) for file in dict.fromkeys(skipped) if file not in loaded]
    return skipped


def _skip_series(inventory: Inventory, patterns: list[str]) -> None:
    described = {scan.series for scan in inventory.scans if scan.series}
    unwanted = {series for series in described if any(matches(series, f"*{pattern}*") for pattern in patterns)}
    skipped = _skip(inventory, lambda scan: scan.series in unwanted, "its series fits 'skip_series'")
    inventory.notes.append(f"'skip_series' left out {counted(len(skipped), 'scan')}.")


def _report_other_anatomy(inventory: Inventory) -> None:
    described = sorted({scan.series for scan in inventory.scans if scan.series and "macul" not in scan.series.lower()})
    if words := {series: found[0] for series in described if (found := _ELSEWHERE.search(series))}:
        inventory.ask(
            f"These series do not seem to show the macula: {some([repr(series) for series in words], 3)}. Leave them "
            "out with 'skip_series' in the reading options.",
            skip_series=list(dict.fromkeys(words.values())),
        )


def _note_depths(inventory: Inventory) -> None:
    depths = sorted({scan.depth for scan in inventory.scans if scan.depth})
    if unusual := [f"{depth:.1f}" for depth in depths if BAND.rows(depth) != SIDE]:
        inventory.notes.append(
            f"Some scans are {some(list(dict.fromkeys(unusual)))} mm deep, and not about 2. The setting "
            "'prepare: retina-mm' crops them to the same depth of tissue as other scanners'."
        )


def _report_remarks(inventory: Inventory) -> None:
    by_remark = defaultdict(list)
    for file, remarks in inventory.remarks.items():
        for remark in remarks:
            by_remark[remark].append(file)
    for remark, files in by_remark.items():
        what, _, remedy = remark.partition(". ")
        options = {"skip_files": files} if "'skip_files'" in remedy else {}
        inventory.ask(f"These files {what} ({len(files)} in all): {some(files)}. {remedy}.", **options)


def collect_scans(
    inventory: Inventory, contents: Mapping[str, Content], reading: Reading
) -> Mapping[tuple[str, int], Metadata]:
    """Add every file of `contents` to the inventory, as scans or as left out. Return each frame's metadata."""
    collector = _Collector(inventory, _usable(inventory, contents))
    inventory.scans, metadata = list(collector.scans()), collector.metadata
    if not reading.load_circle_scans and (
        files := _skip(inventory, lambda s: metadata[s.file, s.frame].circle, _CIRCLE)
    ):
        inventory.notes.append(
            f"Left out {counted(len(files), 'circle scan')}, in {some(list(dict.fromkeys(files)), 3)}."
        )
    if reading.skip_series:
        _skip_series(inventory, reading.skip_series)
    inventory.frames = {scan.file: len(contents[scan.file].pixel_hashes) for scan in inventory.scans}
    for file in inventory.frames:
        if contents[file].warnings:
            inventory.remarks.setdefault(file, []).extend(contents[file].warnings)
    _report_remarks(inventory)
    _report_other_anatomy(inventory)
    _note_depths(inventory)
    if sets := [file for file in inventory.frames if contents[file].runs[0][1].alone]:
        inventory.notes.append("OCTMNIST derives from Kermany's scans, so neither is an outside test for the other.")
        if len(sets) > 1:
            inventory.problems.append(f"{some(sets)} hold the same scans at different sizes. Give only one of them.")
    if reading.crop:
        for scan in inventory.scans:
            scan.crop = reading.crop.of(scan.file)
    return metadata
