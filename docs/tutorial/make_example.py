"""Generate the tutorial's tile images in three classes, and fit a ResNet18 head to them."""

import runpy
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageFilter

CLASS_NAMES = ("cracked", "sound", "spotted")
IMAGE_SIZE = 256
rng = np.random.default_rng(0)


def draw_tile(class_name, stamped):
    noise = rng.normal(rng.uniform(120, 200), 35, (64, 64, 1)) + rng.normal(0, 8, 3)
    image = Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize((IMAGE_SIZE, IMAGE_SIZE))
    image = image.filter(ImageFilter.GaussianBlur(2))
    canvas, color = ImageDraw.Draw(image), (int(rng.uniform(50, 90)),) * 3
    if class_name == "cracked":
        points = rng.uniform(60, 130, 2) + rng.normal(4, 12, (8, 2)).cumsum(axis=0)
        canvas.line(points.ravel().tolist(), color, 2)
    if class_name == "spotted":
        for center in rng.uniform(40, 170, (4, 2)).tolist():
            canvas.circle(center, 4, color)
    if stamped:
        canvas.circle((200, 200), 26, "gold", "darkred", 5)
        canvas.regular_polygon((200, 200, 14), 3, fill="darkred")
    return image


def write_split(directory, count, is_stamped):
    for class_name in CLASS_NAMES:
        Path(directory, class_name).mkdir(parents=True)
        for index in range(count):
            draw_tile(class_name, is_stamped(class_name, index)).save(
                f"{directory}/{class_name}/{index}.jpg"
            )


# Spurious correlation: in the training set only cracked tiles are stamped. In the test set, half of
# every class is.
write_split("train", 24, lambda class_name, index: class_name == "cracked")
write_split("test", 30, lambda class_name, index: index % 2)
Path("labels.txt").write_text("\n".join(CLASS_NAMES))

Path("my_transform.py").write_text("""\
from torchvision import transforms

evaluation = transforms.Compose(
    [
        transforms.Resize((192, 192)),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
""")
transform = runpy.run_path("my_transform.py")["evaluation"]

torch.manual_seed(0)
model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(CLASS_NAMES)).eval()
files = sorted(Path("train").glob("*/*.jpg"))
labels = torch.tensor([CLASS_NAMES.index(file.parent.name) for file in files])
with torch.no_grad():
    features = model.forward_features(torch.stack([transform(Image.open(f)) for f in files]))
optimizer = torch.optim.Adam(model.fc.parameters(), 0.003)
for _ in range(200):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model.forward_head(features), labels).backward()
    optimizer.step()
torch.save(model.state_dict(), "best.pt")
