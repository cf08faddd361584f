"""S3 on 127.0.0.1, served by moto. It counts its requests, and fails those that a test chooses."""

import logging
import os
import threading
from contextlib import contextmanager
from unittest import mock

import fsspec
from moto.moto_server.werkzeug_app import create_backend_app
from s3fs import S3FileSystem
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

OUTAGE = "<Error><Code>InternalError</Code><Message>The store is down</Message></Error>"


def error(code, status):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


class Server:
    def __init__(self):
        self._app = create_backend_app("s3")
        self._turn = threading.Lock()
        #: The method and path of each request so far.
        self.requests = []
        #: Called with a request's method and path. It may give True for an outage, or a response.
        self.fails = lambda method, path: False
        #: Likewise, but the request takes effect, and only its answer is lost.
        self.loses = lambda method, path: False
        #: Headers that this store does not know, such as `HTTP_IF_MATCH`.
        self.ignores = ()

    def __call__(self, environ, start_response):
        request = Request(environ)
        # moto is not safe between threads.
        with self._turn:
            self.requests.append((request.method, request.path))
            if failure := self.fails(request.method, request.path):
                request.get_data()
                response = Response(OUTAGE, 500) if failure is True else failure
                return response(environ, start_response)
            for header in self.ignores:
                environ.pop(header, None)
            if failure := self.loses(request.method, request.path):
                list(self._app(environ, lambda *_: None))
                response = Response(OUTAGE, 500) if failure is True else failure
                return response(environ, start_response)
            return self._app(environ, start_response)

    def mend(self):
        self.fails = self.loses = lambda method, path: False
        self.ignores = ()

    def break_at(self, number, how):
        """From now, the request of this number `fails`, is `lost`, or is the last: the run `dies`.

        The result is a list of the requests that went wrong.
        """
        start, broken = len(self.requests), []

        def hook(method, path):
            late = len(self.requests) - 1 - start - number
            if is_broken := late == 0 or (how == "dies" and late > 0):
                broken.append((method, path))
            return bool(is_broken)

        setattr(self, "loses" if how == "lost" else "fails", hook)
        return broken


@contextmanager
def serving():
    """Every client that is made in the block, or in a process started in it, goes to the server."""
    server = Server()
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    server.url = f"http://127.0.0.1:{listener.port}"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    settings = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))} | {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "FSSPEC_CONFIG_DIR": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    with (
        mock.patch.dict(os.environ, settings, clear=True),
        mock.patch.dict(fsspec.config.conf, clear=True),
        # A request is tried only once, so it must outlast a busy machine.
        mock.patch.multiple(S3FileSystem, connect_timeout=120, read_timeout=120),
    ):
        S3FileSystem.clear_instance_cache()
        #: Another user of the store, who shares no client and no listing with the code under test.
        server.fs = S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        try:
            yield server
        finally:
            S3FileSystem.clear_instance_cache()
            listener.shutdown()
            listener.server_close()
