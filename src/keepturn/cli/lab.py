"""`keepturn lab`: a model endpoint with scripted faults."""

import time
from argparse import ArgumentParser, Namespace

from keepturn.lab import Answer, Lab, Request, prose


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--script", nargs="+", default=[], metavar="STEP", help="one per request: 503*2 outage:2 reset@40")
    add("--port", type=int, default=0, help="default: any free port")
    add("--words", type=int, default=400, help="length of the answer (default: 400)")
    add("--reasoning-words", type=int, default=0, metavar="WORDS", help="length of its reasoning")
    add("--manner", default="obedient", help="how it continues a truncated answer, such as restart")
    add("--pace", type=float, help="words per second (default: no limit)")
    add("--first-token-seconds", type=float, default=0, metavar="SECONDS", help="wait before the first word")
    add("--mean-cut-seconds", type=float, metavar="SECONDS", help="reset connections at random; needs --pace")
    add("--seed", type=int, default=0, help="for the answer and the random resets")
    add("--strict", action="store_true", help="reject a prefill, invalid reasoning or a call with no result")
    add("--quiet", action="store_true", help="print only the URL")


def run_command(args: Namespace) -> int:
    with Lab(
        " ".join(args.script).replace(",", " "),
        Answer(prose(args.words, args.seed), prose(args.reasoning_words, args.seed + 1)),
        manner=args.manner,
        strict=args.strict,
        pace=args.pace,
        first_token_seconds=args.first_token_seconds,
        mean_cut_seconds=args.mean_cut_seconds,
        seed=args.seed,
        keep_bodies=False,
        on_request=None if args.quiet else _print_request,
        port=args.port,
    ) as lab:
        print(lab.url, flush=True)
        while True:
            time.sleep(3600)


def _print_request(request: Request) -> None:
    flags = {"continuation": request.continuation, "closed by the client": request.client_closed}
    line = f"{request.protocol or 'other':9}  {request.status or '---'}  {request.billed:6} chars"
    print(time.strftime("%H:%M:%S"), line, request.step, *filter(flags.get, flags), sep="  ", flush=True)
