HOST = "box.test"  # Chromium is told that it is 127.0.0.1, yet treats it as plain http elsewhere.
MARKUP = """<img src=x onerror="document.title='hit'"> $HOME: #1"""
