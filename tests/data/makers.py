"""Files as scanners, archives and people write them."""

import io
import struct
import zipfile

import numpy as np
import openpyxl
import yaml
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

import octfl
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading
from octfl.data.phantoms import phantom
from octfl.data.readers import read_frames
from tests.support import dicom, picture

SCAN = phantom("DME", np.random.default_rng(0))[::4, ::4].copy()
VOLUME = np.stack([SCAN, SCAN[:, ::-1], SCAN // 2])


def pixels_of(path):
    return [frame.pixels for frame in read_frames(path)]


def inventory_of(folder, cache, **options):
    return take_inventory(folder, cache, reading=Reading(**options), checking=True)


def suggested(folder, cache):
    """The inventory under the options that `data check --suggest` prints, and those options."""
    options = yaml.safe_load(save(folder / "reading.yaml", octfl.suggest_reading(folder)).read_text())
    del options["format"]
    return take_inventory(folder, cache), options


def labels(inventory):
    return [scan.label for scan in inventory.scans]


def save_eyes(folder, *names):
    """One DICOM scan for each name, such as `101_R` or `101_R_20240311`."""
    for name in names:
        tags = dict(zip(("PatientID", "ImageLaterality", "StudyDate"), name.split("_"), strict=False))
        save(folder / f"{name}.dcm", dicom(picture(list(name.encode())), **tags))


def reasons(inventory):
    return {item.file: ("refused: " if item.refused else "skipped: ") + item.reason for item in inventory.left_out}


def save(path, thing, **options):
    """A DICOM data set, an array as a picture, or text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(thing, Dataset):
        thing.save_as(path, **(options or {"enforce_file_format": True}))
    elif isinstance(thing, np.ndarray):
        Image.fromarray(thing).save(path, **options)
    else:
        path.write_bytes(thing.encode() if isinstance(thing, str) else thing)
    return path


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def deepened(pixels, bits):
    return pixels if bits == 8 else np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def encoded(pixels, kind, **options):
    Image.fromarray(pixels).save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def encapsulated(dataset, syntax, frames):
    dataset.PixelData = encapsulate(frames)
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _through_gdcm(path, syntax):
    import gdcm

    reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    fragments = change.GetOutput().GetDataElement().GetSequenceOfFragments()
    values = [fragments.GetFragment(i).GetByteValue().GetBuffer() for i in range(fragments.GetNumberOfFragments())]
    return [value.encode("utf-8", "surrogateescape") for value in values]


def save_in_syntax(path, syntax, bits=8, pixels=VOLUME):
    values = deepened(pixels, bits)
    dataset = dicom(values, bits)
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        encapsulated(dataset, syntax, _through_gdcm(save(path, dataset), syntax))
    elif syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
        encapsulated(dataset, syntax, [encoded(frame, "JPEG", quality=100) for frame in pixels])
    elif syntax.is_compressed:
        loss = {uid.JPEGLSNearLossless: {"jls_error": 1}, uid.JPEG2000: {"j2k_psnr": [80]}}
        dataset.compress(syntax, **loss.get(syntax, {}))
    else:
        dataset.file_meta.TransferSyntaxUID = syntax
        if syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = values.byteswap().tobytes()
    return save(path, dataset)


def raw_intensity(pixels):
    """The linear values that Heidelberg's logarithmic display scale shows as `pixels`."""
    return (np.exp(pixels / 255 * 8.285 - 8.3) - 2.44e-4).astype("<f4")


def vol(raw, patient=b"P7", eye=b"OS", pattern=3):
    count, height, width = raw.shape
    head = bytearray(2048)
    struct.pack_into("<12s3I3d2I2d", head, 0, b"HSF-OCT-103", width, count, height, 0.01, 0.1, 0.004, 8, 8, 0.01, 0.01)
    struct.pack_into("<4s8xiI", head, 84, eye, pattern, 256 + 4 * width)
    struct.pack_into("<I21s", head, 136, 41, patient)
    scans = [
        struct.pack("<12sI4d2I200x", b"HSF-BS-103", 256 + 4 * width, 0, -i, 1, -i, 1, 256) + bytes(4 * width)
        for i in range(count)
    ]
    return bytes(head) + bytes(range(64)) + b"".join(h + f.tobytes() for h, f in zip(scans, raw, strict=True))


def e2e_image(pixels):
    """The B-scan that shows as `pixels`: each linear value is 1.MANTISSA x 2^(EXPONENT - 63)."""
    fraction, exponent = np.frexp(raw_intensity(pixels).astype(float))
    return e2e_stored((exponent + 62) * 1024 + np.rint((2 * fraction - 1) * 1024))


def e2e_stored(values):
    codes = np.asarray(values).astype("<u2")
    return struct.pack("<5I", codes.nbytes, 0x02200201, codes.size, *codes.shape) + codes.tobytes()


def e2e(*series):
    """Each series is (patient number, patient id, eye, images), and gets a directory of its own."""
    out, previous = bytearray(88), 0
    for number, (patient, name, eye, images) in enumerate(series, 11):
        localizer = struct.pack("<5I", 4, 0x02010201, 4, 2, 2) + bytes(4)
        items = [
            ((patient, -1, -1, -1), 9, struct.pack("31s66s4x1s25s", b"", b"", b"F", name)),
            ((patient, 1, number, -1), 11, bytes(14) + eye),
            ((patient, 1, number, -1), 0x40000000, localizer),
            *(((patient, 1, number, 2 * i), 0x40000000, image) for i, image in reversed(list(enumerate(images)))),
        ]
        place = len(out)
        out += struct.pack("<12sI20x4I", b"MDbDir", 100, len(items), place, previous, 0)
        start, body = len(out) + 44 * len(items), b""
        for ids, kind, data in items:
            out += struct.pack("<4I4i2H2I", len(out), start + len(body), len(data), 0, *ids, 1, 0, kind, 0)
            body += struct.pack("<12s5I4i2H2I", b"MDbData", 0, 0, 0, len(data), 0, *ids, 1, 0, kind, 0) + data
        out += body
        previous = place
    out[:88] = struct.pack("<12sI20x12sI20x4I", b"CMDb", 100, b"MDbMDir", 100, 512, previous, 0, 0)
    return bytes(out)


def heyex_xml(*series, patient="P7"):
    """Each series is (eye, localizer's name, B-scans' names)."""
    image = r"<Image><ImageType><Type>{}</Type></ImageType><ImageData><ExamURL>file:///C:\old\{}</ExamURL>"
    image += "</ImageData></Image>"
    body = "".join(
        f"<Series><ID>{number}</ID><Laterality>{eye}</Laterality>{image.format('LOCALIZER', localizer)}"
        f"{''.join(image.format('OCT', name) for name in names)}</Series>"
        for number, (eye, localizer, names) in enumerate(series, 11)
    )
    person = f"<PatientID>{patient}</PatientID><LastName>Müller</LastName>"
    return f"<HEDX><BODY><Patient>{person}<Study>{body}</Study></Patient></BODY></HEDX>".encode("latin-1")


def octmnist(path, counts=(6, 2, 4)):
    images = np.random.default_rng(0).integers(0, 256, (sum(counts), 28, 28), dtype=np.uint8)
    labels, cuts, arrays = np.arange(sum(counts), dtype=np.uint8)[:, None] % 4, np.cumsum(counts)[:2], {}
    for name, x, y in zip(("train", "val", "test"), np.split(images, cuts), np.split(labels, cuts), strict=True):
        arrays |= {f"{name}_images": x, f"{name}_labels": y}
    np.savez_compressed(path, **arrays)
    return images


def side_by_side(scan, seed=0):
    """A square fundus view, the B-scan to its right, and a caption strip of 40 rows."""
    side, rng = len(scan), np.random.default_rng(seed)
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    fundus = (150 - 35 * (x**2 + y**2) + rng.normal(0, 12, x.shape)).clip(0, 255).astype(np.uint8)
    caption = np.zeros((40, side + scan.shape[1]), np.uint8)
    caption[10:20, 10:150:3] = 255
    return np.vstack([np.hstack([fundus, scan]), caption])


def rewritten_workbook(path, rows, part, replacements):
    """A workbook of `rows`, in whose XML `part` some bytes are replaced, to hold what openpyxl cannot write."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            content = source.read(name)
            for old, new in replacements.items() if name == part else ():
                assert old in content
                content = content.replace(old, new)
            target.writestr(name, content)
    return path
