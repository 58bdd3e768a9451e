"""Where one patch looks in a group of four frames, and how much of its attention crosses frames in each layer."""

from pathlib import Path

from matplotlib.figure import Figure

from moonvit3d import MoonViT3D, Sampling, pack, read_frames

video, sampling = Path(__file__).with_name("sample.mp4"), Sampling(start_seconds=0.5, end_seconds=2.5, fps=2)
# Released SigLIP attends within each frame by default. "moonshotai/Kimi-K2.5" attends jointly as it is.
model = MoonViT3D.from_pretrained("google/siglip2-base-patch16-224", frames_apart=False)
packed = pack([video], model.config, sampling)  # three frames of a cat, and one of a cup

_, rows, columns = packed.grid_thw[0].tolist()
row, column, layers = rows // 2, columns // 2, range(model.config.num_hidden_layers)
maps = model.attention_maps(packed.pixel_values, packed.grid_thw, row * columns + column, layers=layers)
crossing = [100 * weights[:, 1:].sum((1, 2, 3)).mean().item() for weights in maps]  # (heads, frames, rows, columns)
for layer, share in zip(layers, crossing, strict=True):
    print(f"layer {layer:>2}: {share:.0f}% of the attention goes to the other frames")

figure = Figure(figsize=(11, 5), layout="constrained")
panels, heat = figure.subplot_mosaic("0123;SSSS"), maps[len(maps) // 2].mean(0).cpu()
for number, frame in enumerate(read_frames(video, sampling)):
    axes, extent = panels[str(number)], (0, columns, rows, 0)
    axes.imshow(frame.pixels, extent=extent)
    axes.imshow(heat[number].sqrt(), extent=extent, cmap="inferno", alpha=0.7, vmin=0, vmax=heat.max().sqrt())
    axes.set(title=f"frame {number}, layer {len(maps) // 2}", xticks=[], yticks=[])
panels["0"].plot(column + 0.5, row + 0.5, "c+")
panels["S"].bar(layers, crossing)
panels["S"].set(xlabel="layer", ylabel="% to other frames", ylim=(0, 100))
figure.savefig("attention.png")
print("Wrote attention.png")
