"""What an update of the weights has left behind, as a trainer sees it."""

from harness import COMPLETIONS, body_for


def results(outcome):
    return [replica["result"] for replica in outcome["replicas"]]


def served(daemon, model="m"):
    """What the fleet generates with: a set of (replica, version, weights)."""
    replies = daemon.post_all(COMPLETIONS, [body_for(COMPLETIONS, [i], top={"model": model}) for i in range(12)])
    stamps = ("X-Tailgate-Replica", "X-Tailgate-Version")
    return {(*(reply.headers[name] for name in stamps), reply.json["choices"][0]["text"]) for reply in replies}


def weights(daemon, model="m"):
    """The same without the replicas: a set of (version, weights)."""
    return {entry[1:] for entry in served(daemon, model)}
