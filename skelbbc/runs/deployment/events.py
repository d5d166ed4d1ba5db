"""From a timeline of windows to events.

Each class is joined on its own, across short breaks. So a doubtful moment does not cut one fall in two, and nothing is
outvoted: every window with a class lies in an event of that class. Events of different classes can therefore overlap.
"""

from collections.abc import Iterable

from skelbbc.runs.deployment.answers import Guarantee, Span, WindowPrediction


class Event(Span, Guarantee):
    """What is proved is that of its best window: within `radius`, no change removes the event."""

    label: str
    confidence: float  # the highest of its windows
    windows: int
    rejected: bool  # all its windows are


class EventTracker:
    """Takes windows in order, and remembers only each class's latest event."""

    def __init__(self, longest_break: float) -> None:
        self.longest_break = longest_break + 1e-6  # seconds, from the end of an event to a window that continues it
        self._latest: dict[str, Event] = {}

    def add(self, window: WindowPrediction) -> Event | None:
        """The event that the window begins or continues, as far as it has come. None if nobody is seen."""
        if (label := window["label"]) is None or window["confidence"] is None:
            return None
        event: Event = {
            "label": label,
            "start": window["start"],
            "end": window["end"],
            "start_s": window["start_s"],
            "end_s": window["end_s"],
            "confidence": window["confidence"],
            "windows": 1,
            "rejected": bool(window["rejected"]),
        }
        best: Guarantee = window
        if (earlier := self._latest.get(label)) and window["start_s"] - earlier["end_s"] <= self.longest_break:
            event["start"], event["start_s"] = earlier["start"], earlier["start_s"]
            event["confidence"] = max(event["confidence"], earlier["confidence"])
            event["windows"] += earlier["windows"]
            event["rejected"] &= earlier["rejected"]
            best = earlier if earlier.get("radius", 0) > window.get("radius", 0) else window
        if "radius" in best:
            event.update({"certified": best["certified"], "radius": best["radius"], "radius_text": best["radius_text"]})
        self._latest[label] = event
        return event.copy()


def events_of(timeline: Iterable[WindowPrediction], longest_break: float) -> list[Event]:
    """In the order of their starts."""
    found = filter(None, map(EventTracker(longest_break).add, timeline))
    return list({(event["label"], event["start"]): event for event in found}.values())
