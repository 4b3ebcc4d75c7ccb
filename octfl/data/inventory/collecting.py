"""Collecting a folder's scans from its files' contents, where files bear on one another: copies, lists and series."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from posixpath import dirname, join

from octfl.common.text import counted, some
from octfl.data.cache.contents import Content
from octfl.data.grouping import distinct, group_by
from octfl.data.options import Reading
from octfl.data.readers.findings import FileKind, Flaw
from octfl.data.readers.frame import Metadata, matches
from octfl.data.records import BAND, SIDE, Inventory, LeftOut, Person, Scan

FrameMetadata = dict[tuple[str, int], Metadata]
"""The metadata of frames, by file and frame number."""

_OTHER_ANATOMY = re.compile(
    r"\b(optic dis[ck]|optic nerve|dis[ck]|onh|rnfl|anterior|cornea|angle|pachymetry)\b", re.IGNORECASE
)


def _beside_damaged_xml(contents: Mapping[str, Content]) -> Iterator[LeftOut]:
    """Refuse the pictures of a Heidelberg export whose XML cannot be read."""
    damaged = {dirname(file): file for file, content in contents.items() if content.kind is FileKind.DAMAGED_XML}
    if not damaged:
        return
    for file, content in contents.items():
        xml = damaged.get(dirname(file))
        if xml and content.is_picture:
            yield LeftOut(file, f"only {xml} could tell whether it is a B-scan; export the folder again", refused=True)


def _repeated_uids(inventory: Inventory, contents: Mapping[str, Content]) -> Iterator[LeftOut]:
    """Skip all but the first file of each DICOM object. If their pixels differ, refuse them all."""
    dicom_files = [file for file, content in contents.items() if content.first_metadata.uid]
    for files in group_by(dicom_files, lambda file: contents[file].first_metadata.uid).values():
        original, *copies = files
        if any(contents[copy].pixel_hashes != contents[original].pixel_hashes for copy in copies):
            reason = f"{some(files)} share one DICOM UID but differ in their pixels; export them again"
            yield from (LeftOut(file, reason, refused=True) for file in files)
            continue
        yield from (LeftOut(copy, f"a copy of {original}, with the same DICOM UID") for copy in copies)
        top_folders = {dirname(file).partition("/")[0] for file in files}
        if len(top_folders) > 1 and not inventory.table:
            inventory.flaws[original] = [Flaw.COPY_IN_OTHER_CLASS]


def _usable_contents(inventory: Inventory, contents: Mapping[str, Content]) -> dict[str, Content]:
    """Select the files that hold frames or list them, and record the others as left out."""
    left_out = [
        LeftOut(file, content.reason, content.refused, content.kind)
        for file, content in contents.items()
        if content.reason
    ]
    left_out += _beside_damaged_xml(contents)
    left_out += _repeated_uids(inventory, contents)
    inventory.left_out += left_out
    unusable = {item.file for item in left_out}
    return {file: content for file, content in contents.items() if file not in unusable}


def _caseless(file: str) -> str:
    return unicodedata.normalize("NFC", file).casefold()


def _shared_volumes(contents: Mapping[str, Content]) -> dict[str, str]:
    """Name the volume of each file that is a part of one: of a DICOM concatenation, or a series of single frames."""

    def volume_id(file: str) -> str | None:
        content = contents[file]
        is_single_frame = len(content.pixel_hashes) == 1
        return content.first_metadata.concatenation or (content.first_metadata.series_id if is_single_frame else None)

    def volume(file: str) -> tuple[str | None, str | None, str | None]:
        metadata = contents[file].first_metadata
        return volume_id(file), metadata.patient, metadata.issuer  # an anonymiser can give everyone one series

    volumes = [files for files in group_by(filter(volume_id, contents), volume).values() if len(files) > 1]
    return {file: f"{files[0]}#series" for files in volumes for file in files}


def _volume_names(file: str, frames: list[Metadata]) -> list[str]:
    """Name each frame's volume: the file, and the series too if the file has several."""
    if len({metadata.series_id for metadata in frames}) > 1:
        return [f"{file}#{metadata.series_id}" for metadata in frames]
    return [file] * len(frames)


class _Collector:
    """Makes scans of usable files. A picture beside a Heidelberg XML is a scan only if the XML lists it."""

    def __init__(self, inventory: Inventory, contents: dict[str, Content]) -> None:
        self.metadata: FrameMetadata = {}
        self._inventory = inventory
        self._contents = contents
        self._shared_volumes = _shared_volumes(contents)
        exports = {dirname(file) for file, content in contents.items() if content.listed}
        self._exported_pictures = {
            _caseless(file): file
            for file in contents
            if exports and dirname(file) in exports and contents[file].is_picture
        }
        self._unlisted = dict.fromkeys(self._exported_pictures.values())

    def _scan(self, file: str, frame: int, pixel_hash: str, metadata: Metadata, volume: str | None) -> Scan:
        self.metadata[file, frame] = metadata
        person = Person(metadata.birth_digest, metadata.sex, metadata.surname_digest)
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
            device=metadata.device,
            person=person if any(person) else None,
            flawed=frame in self._contents[file].flawed_frames,
        )

    def _listed_scans(self, xml: str, listed: list[tuple[str, Metadata]]) -> Iterator[Scan]:
        self._inventory.described_by.append(xml)
        volumes = _volume_names(xml, [metadata for _, metadata in listed])
        missing = []
        for index, (name, metadata) in enumerate(listed):
            picture = self._exported_pictures.get(_caseless(join(dirname(xml), name)))
            if picture is None:
                missing.append(name)
            elif picture in self._unlisted:
                del self._unlisted[picture]
                scan = self._scan(picture, 1, self._contents[picture].pixel_hashes[0], metadata, volumes[index])
                scan.listed = xml, index + 1
                yield scan
        if missing:
            self._inventory.add_problem(
                f"{xml} lists {counted(len(missing), 'B-scan')} that cannot be loaded: {some(missing)}. "
                "Export the folder again."
            )

    def _own_scans(self, file: str, content: Content) -> Iterator[Scan]:
        if len(content.pixel_hashes) == 1:
            yield self._scan(file, 1, content.pixel_hashes[0], content.first_metadata, self._shared_volumes.get(file))
            return
        frames = list(content.frames())
        volumes = _volume_names(file, [metadata for _, metadata in frames])
        for index, (pixel_hash, metadata) in enumerate(frames):
            volume = None if metadata.unrelated_frames else self._shared_volumes.get(file, volumes[index])
            yield self._scan(file, index + 1, pixel_hash, metadata, volume)

    def collect(self) -> None:
        """Add the scans to the inventory, and record the pictures that no XML lists as left out."""
        exported_pictures = set(self._exported_pictures.values())
        for file, content in self._contents.items():
            if content.listed:
                self._inventory.scans += self._listed_scans(file, content.listed)
            elif file not in exported_pictures:
                self._inventory.scans += self._own_scans(file, content)
        reason = "a localizer or other picture that the XML beside it does not list as a B-scan"
        self._inventory.left_out += [LeftOut(file, reason) for file in self._unlisted]


def _skip_scans(inventory: Inventory, unwanted: Callable[[Scan], bool], reason: str) -> list[str]:
    """Leave some scans out, and return the file of each. The other frames of a file keep their numbers."""
    files = [scan.file for scan in inventory.scans if unwanted(scan)]
    inventory.scans = [scan for scan in inventory.scans if not unwanted(scan)]
    loaded = {scan.file for scan in inventory.scans}
    for file in distinct(files):
        if file not in loaded:
            inventory.left_out.append(LeftOut(file, reason, kind=FileKind.EXCLUDED_BY_OPTION))
    return files


def _skip_circles(inventory: Inventory, metadata: FrameMetadata) -> None:
    reason = "a circle scan, as is made round the optic disc, and no macular B-scan; 'load_circle_scans' keeps it"
    files = _skip_scans(inventory, lambda scan: metadata[scan.file, scan.frame].circle, reason)
    if files:
        inventory.notes.append(f"Left out {counted(len(files), 'circle scan')}, in {some(distinct(files), 3)}.")


def _skip_en_face(inventory: Inventory, metadata: FrameMetadata) -> None:
    reason = "an en-face image, whose orientation is TRANSVERSE, and no B-scan"
    files = _skip_scans(inventory, lambda scan: metadata[scan.file, scan.frame].en_face, reason)
    if files:
        inventory.notes.append(f"Left out {counted(len(files), 'en-face frame')}, in {some(distinct(files), 3)}.")


def _descriptions(inventory: Inventory) -> list[str]:
    return sorted({scan.series for scan in inventory.scans if scan.series})


def _skip_series(inventory: Inventory, patterns: list[str]) -> None:
    unwanted = {text for text in _descriptions(inventory) if any(matches(text, f"*{part}*") for part in patterns)}
    files = _skip_scans(inventory, lambda scan: scan.series in unwanted, "its series fits 'skip_series'")
    inventory.notes.append(f"'skip_series' left out {counted(len(files), 'scan')}.")


def _is_whole(parts: list[Content]) -> bool:
    """Tell whether a concatenation has at least two files, as many as it declares, and no gap between their frames."""
    frames = 0
    for part in sorted(parts, key=lambda part: part.first_metadata.frames_before or 0):
        metadata = part.first_metadata
        if len(parts) < (metadata.parts or 2) or (metadata.frames_before or 0) > frames:
            return False
        frames += len(part.pixel_hashes)
    return True


def _report_missing_parts(inventory: Inventory, contents: Mapping[str, Content]) -> None:
    """Report the concatenations that give scans but lack a file. `contents` are those of the usable files."""
    parts = [file for file, content in contents.items() if content.first_metadata.concatenation]
    incomplete = [
        files[0]
        for files in group_by(parts, lambda file: contents[file].first_metadata.concatenation).values()
        if any(file in inventory.frames for file in files) and not _is_whole([contents[file] for file in files])
    ]
    if incomplete:
        inventory.add_problem(
            f"These files are parts of DICOM volumes that lack another part ({len(incomplete)} in all): "
            f"{some(incomplete)}. The slices that show the disease may be missing, so export the series again."
        )


def _record_flaws(inventory: Inventory, contents: Mapping[str, Content]) -> None:
    """Record each loaded file's flaws. One that has none as a whole can still be unfit in most of its frames."""
    for file, scans in group_by(inventory.scans, lambda scan: scan.file).items():
        flaws = contents[file].flaws
        if not flaws and 2 * sum(scan.flawed for scan in scans) > len(scans):
            flaws = [Flaw.MOSTLY_UNFIT]
        if flaws:
            inventory.flaws.setdefault(file, []).extend(flaws)


def _report_flaws(inventory: Inventory) -> None:
    files_by_flaw = defaultdict(list)
    for file, flaws in inventory.flaws.items():
        for flaw in flaws:
            files_by_flaw[flaw].append(file)
    for flaw, files in files_by_flaw.items():
        text = f"These files {flaw.description} ({len(files)} in all): {some(files)}. {flaw.remedy}."
        options = {"skip_files": files} if flaw.skippable else {}
        inventory.add_problem(text, **options)


def _report_other_anatomy(inventory: Inventory) -> None:
    anatomy_by_series = {}
    for series in _descriptions(inventory):
        anatomy = _OTHER_ANATOMY.search(series)
        if anatomy and "macul" not in series.lower():
            anatomy_by_series[series] = anatomy[0]
    if anatomy_by_series:
        shown = some([repr(series) for series in anatomy_by_series], 3)
        inventory.add_problem(
            f"These series do not seem to show the macula: {shown}. Leave them out with 'skip_series' in the reading "
            "options.",
            skip_series=distinct(anatomy_by_series.values()),
        )


def _note_depths(inventory: Inventory) -> None:
    depths = sorted({scan.depth for scan in inventory.scans if scan.depth})
    unusual = distinct(f"{depth:.1f}" for depth in depths if BAND.rows(depth) != SIDE)
    if unusual:
        inventory.notes.append(
            f"Some scans are {some(unusual)} mm deep, and not about 2. The setting 'prepare: retina-mm' crops them to "
            "the same depth of tissue as other scanners'."
        )


def _note_octmnist(inventory: Inventory, contents: Mapping[str, Content]) -> None:
    files = [file for file in inventory.frames if contents[file].first_metadata.unrelated_frames]
    if files:
        inventory.notes.append("OCTMNIST derives from Kermany's scans, so neither is an outside test for the other.")
    if len(files) > 1:
        inventory.add_problem(f"{some(files)} hold the same scans at different sizes. Give only one of them.")


def collect_scans(inventory: Inventory, contents: Mapping[str, Content], reading: Reading) -> FrameMetadata:
    """Add every file of `contents` to the inventory, as scans or as left out. Return each frame's metadata."""
    usable = _usable_contents(inventory, contents)
    collector = _Collector(inventory, usable)
    collector.collect()
    _skip_en_face(inventory, collector.metadata)
    if not reading.load_circle_scans:
        _skip_circles(inventory, collector.metadata)
    if reading.skip_series:
        _skip_series(inventory, reading.skip_series)
    if reading.crop:
        for scan in inventory.scans:
            scan.crop = reading.crop.of(scan.file)

    inventory.frames = {scan.file: len(contents[scan.file].pixel_hashes) for scan in inventory.scans}
    _record_flaws(inventory, contents)
    _report_flaws(inventory)
    _report_missing_parts(inventory, usable)
    _report_other_anatomy(inventory)
    _note_depths(inventory)
    _note_octmnist(inventory, contents)
    return collector.metadata
