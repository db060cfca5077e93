"""An IPython start-up file that makes a Pillow image a result when code shows it or saves it, as at E2B."""


def _display_pillow_images() -> None:
    # The file runs in the namespace of the user's code, so its names are kept inside this function.
    import functools

    from IPython.display import display
    from PIL import Image, ImageShow

    # Pillow would otherwise prefer a desktop's viewer, if the image happens to have one.
    ImageShow.register(ImageShow.IPythonViewer(), order=0)
    save = Image.Image.save

    @functools.wraps(save)
    def save_and_display(image: Image.Image, fp: object, *arguments: object, **options: object) -> None:
        save(image, fp, *arguments, **options)
        # Displaying an image saves it too, but into a buffer.
        if isinstance(fp, str):
            display(image)

    Image.Image.save = save_and_display


_display_pillow_images()
del _display_pillow_images
