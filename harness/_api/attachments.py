"""Turns a file, some bytes or an `Attachment` into one of ACP's content blocks."""

import base64
import mimetypes
import os
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import attrs

from .._util import checks
from .._util.aliases import Json, StrPath
from .._values.errors import LimitExceeded
from .._values.events import Attachment
from .._values.limits import ATTACHED_BYTES, MIB
from .._values.settings import Settings


def to_block(
    source: StrPath | bytes | Attachment,
    mime_type: str | None,
    name: str | None,
    settings: Settings,
    attached_bytes: int,
) -> tuple[Json, int]:
    """The block, and how many bytes the prompt has attached with it."""
    mime_type = None if mime_type is None else checks.word(mime_type, "mime_type")
    name = None if name is None else checks.word(name, "name")
    if isinstance(source, Attachment):
        attachment = attrs.evolve(
            source, mime_type=mime_type or source.mime_type, name=name or source.name
        )
        if not isinstance(source.data, bytes | None):
            raise ValueError(
                f"an attachment's data must be bytes, not {type(source.data).__name__}"
            )
        text = checks.text(source.text or "", "an attachment's text")
        total = _within_limit(attached_bytes + len(source.data or b"") + len(text.encode()))
        return _block(attachment), total
    if isinstance(source, bytes):
        data, uri = source, None
    else:
        path = checks.path(source, "an attachment that is not bytes or an Attachment")
        data = _read(path, attached_bytes)
        uri = None if name else _uri_for_agent(path, settings)
        name = name or os.path.basename(source)
    total = _within_limit(attached_bytes + len(data))
    return _block(_classify(data, mime_type, name, uri)), total


def _within_limit(size: int) -> int:
    if size > ATTACHED_BYTES:
        raise LimitExceeded(
            f"a prompt's attachments are over {ATTACHED_BYTES // MIB} MiB: "
            "put the file in the workspace and name it in the prompt"
        )
    return size


def _read(path: Path, attached_bytes: int) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise ValueError(f"cannot attach {str(path)!r}: it is not a regular file")
        _within_limit(attached_bytes + size)
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot attach {str(path)!r}: {error.strerror}") from None


def _uri_for_agent(path: Path, settings: Settings) -> str | None:
    if not path.is_relative_to(settings.workspace):
        return None
    root = PurePosixPath(settings.agent_workspace or settings.workspace)
    return f"file://{quote(str(root / path.relative_to(settings.workspace)))}"


def _classify(data: bytes, given: str | None, name: str | None, uri: str | None) -> Attachment:
    mime_type = given or mimetypes.guess_type(name or "", strict=False)[0] or ""
    # The content comes before the name, by which TypeScript is video and SVG is an image.
    if mime_type != "application/pdf" and (text := _as_text(data)) is not None:
        mime_type = given or (mime_type if mime_type.startswith("text/") else "text/plain")
        return Attachment("resource", mime_type, uri, name, text=text)
    if not mime_type or mime_type.startswith("text/"):
        raise ValueError(
            f"cannot attach {repr(name) if name else 'these bytes'}: it is not UTF-8 text. "
            "Save it as UTF-8 or, if it is binary, give its mime_type"
        )
    family = mime_type.partition("/")[0]
    kind = family if family in ("image", "audio") else "resource"
    return Attachment(kind, mime_type, uri, name, data=data)


def _as_text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def _block(attachment: Attachment) -> Json:
    for field in ("mime_type", "uri", "name"):
        if (value := getattr(attachment, field)) is not None:
            checks.word(value, f"an attachment's {field}")
    typed = {"mimeType": attachment.mime_type} if attachment.mime_type else {}
    uri = attachment.uri or f"attachment:///{quote(attachment.name or 'unnamed')}"
    match attachment:
        case Attachment("image" | "audio" as kind, str(), data=bytes(data)):
            return {"type": kind, "data": base64.b64encode(data).decode(), **typed}
        case Attachment("resource", text=str(text), data=None):
            return {"type": "resource", "resource": {"uri": uri, "text": text, **typed}}
        case Attachment("resource", text=None, data=bytes(data)):
            blob = base64.b64encode(data).decode()
            return {"type": "resource", "resource": {"uri": uri, "blob": blob, **typed}}
        case Attachment("resource_link", uri=str(), text=None, data=None):
            return {"type": "resource_link", "uri": uri, "name": attachment.name or uri, **typed}
    raise ValueError(
        "an Attachment must be an 'image' or 'audio' with mime_type and data, "
        "a 'resource' with either text or data, or a 'resource_link' with only a uri"
    )
