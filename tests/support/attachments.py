"""Builders of attachments, and of messages that carry them."""

import io
import struct
import zipfile
import zlib
from email.message import EmailMessage

PASSWORD_FORM = b'<form action="https://login.test/"><input name=p TYPE="Password"></form>'


def build_message(data, name, media_type="application/octet-stream", *, padding_bytes=0):
    message = EmailMessage()
    message["From"], message["Subject"] = "Sam <sam@sender.test>", "Note"
    message.set_content("See the file.")
    message.add_attachment(data, *media_type.split("/"), filename=name)
    if padding_bytes:
        message.add_attachment(bytes(padding_bytes), "image", "png", filename="photo.png")
    message.set_boundary("boundary")
    return message.as_bytes()


def build_pdf(text, url, *, operator_count=0):
    stream = b"BT /F1 12 Tf 72 720 Td (%b) Tj ET " % text.encode() + b"q Q " * operator_count
    stream = zlib.compress(stream, 1)
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Annots[6 0 R]"
        b"/Resources<</Font<</F1 5 0 R>>>>>>",
        b"<</Length %d/Filter/FlateDecode>>\nstream\n%b\nendstream" % (len(stream), stream),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        b"<</Type/Annot/Subtype/Link/Rect[0 0 99 99]/A<</S/URI/URI(%b)>>>>" % url.encode(),
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % item for item in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Size 7/Root 1 0 R>>\n%%EOF"


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def build_tnef(files, *, body=None, compressed_rtf=None):
    attributes = [(1, 0x00069007, struct.pack("<Q", 1252))]
    if body:
        attributes.append((1, 0x0002800C, body + b"\0"))
    if compressed_rtf:
        header = struct.pack("<IHHII", 1, 0x0102, 0x1009, 1, len(compressed_rtf))
        padding = bytes(-len(compressed_rtf) % 4)
        attributes.append((1, 0x00069003, header + compressed_rtf + padding))
    for name, data in files.items():
        attributes += [
            (2, 0x00069002, bytes(14)),
            (2, 0x00018010, name.encode("cp1252") + b"\0"),
            (2, 0x0006800F, data),
        ]
    return b"\x78\x9f\x3e\x22\x01\0" + b"".join(
        struct.pack("<BII", level, key, len(data)) + data + struct.pack("<H", sum(data) % 65536)
        for level, key, data in attributes
    )
