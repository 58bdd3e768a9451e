"""Makes examples/sample.mp4: two seconds each of three photos that ship with scikit-image, under a moving camera.

The cat is by Stefan van der Walt (CC0). The coffee is by Rachel Michetti, courtesy of Pikolo Espresso Bar (CC0).
The rocket is by SpaceX (public domain).
"""

from pathlib import Path

from material import moving_view, photo, write_video

FPS, SCENE_FRAMES = 24, 48

if __name__ == "__main__":
    pictures = [photo(name) for name in ("chelsea.png", "coffee.png", "rocket.jpg")]
    frames = (moving_view(picture, (640, 360), k / SCENE_FRAMES) for picture in pictures for k in range(SCENE_FRAMES))
    print(write_video(Path(__file__).parents[1] / "examples" / "sample.mp4", frames, FPS, options={"crf": "26"}))
