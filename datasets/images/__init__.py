"""Sets of images, recognised by what their files hold."""
