"""Images in the sizes and formats that the benchmarks send."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

from PIL import ExifTags, Image

from conceptserve.images.encoding import encode_image
from conceptserve.images.files import find_files
from conceptserve.images.preprocessing.fast_jpeg import create_upscaled_jpeg


def read_images(directory):
    """Read the RGB images in `directory`. TorchServe's stock handler fails on other modes."""
    return [file.read_bytes() for file in find_files(directory) if Image.open(file).mode == "RGB"]


def resize_to_12_megapixels(image):
    decoded = Image.open(io.BytesIO(image))
    return create_upscaled_jpeg(
        decoded, (4000, 3000) if decoded.width >= decoded.height else (3000, 4000)
    )


def make_variants(images):
    import pillow_heif

    pillow_heif.register_heif_opener()
    decoded = [Image.open(io.BytesIO(data)) for data in images]
    return {
        "JPEG, as given": images,
        "thumbnail": [encode_image(image.resize((128, 96)), "JPEG") for image in decoded],
        "12 megapixels": [resize_to_12_megapixels(data) for data in images[:4]],
        "PNG": [encode_image(image, "PNG", compress_level=3) for image in decoded],
        "HEIC": [
            encode_image(image, "HEIF", enc_params={"preset": "ultrafast"}) for image in decoded[:4]
        ],
    }


def make_uniform_png(width, height):
    """Return a transparent RGBA PNG, with a compression ratio of about 1000."""
    compressor, row = zlib.compressobj(strategy=zlib.Z_RLE), bytes(1 + 4 * width)
    rows = b"".join(compressor.compress(row) for _ in range(height)) + compressor.flush()
    chunks = b"IHDR" + struct.pack(">IIBBxxx", width, height, 8, 6), b"IDAT" + rows, b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def make_largest_files():
    """Return a file of each format, at or near the server's default limits."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    (rotated_exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    max_size, phone_size, color = (12000, 9900), (8064, 6048), (40, 90, 160, 128)
    factories = {
        "PNG": lambda: make_uniform_png(*max_size),
        "WebP": lambda: encode_image(
            Image.new("RGBA", (8700, 6600), color), "WEBP", lossless=True, method=0, quality=0
        ),
        "JPEG": lambda: encode_image(
            Image.new("RGB", (12000, 9000), color), "JPEG", exif=rotated_exif
        ),
        "TIFF": lambda: encode_image(Image.new("F", max_size), "TIFF", compression="packbits"),
        "GIF": lambda: encode_image(
            Image.new("P", max_size), "GIF", transparency=0, optimize=False
        ),
        "AVIF": lambda: encode_image(Image.new("RGB", phone_size, color), "AVIF", speed=10),
        "HEIC": lambda: encode_image(
            Image.new("RGB", phone_size, color), "HEIF", enc_params={"preset": "ultrafast"}
        ),
        "BMP": lambda: encode_image(Image.new("RGB", (4500, 3500), color), "BMP"),
        "PPM": lambda: b"P2 1000 1000 255\n" + b"99 " * 1000**2,  # Pillow's decoder is pure Python.
    }
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(factories, pool.map(lambda make: make(), factories.values()), strict=True))
