"""The phases of a learner whose engines sleep, for a `Case`."""


def park_moments(learner, case):
    learner.parking.park_moments()


def park(learner, case):
    learner.parking.park()


def unpark(learner, case):
    learner.parking.unpark()


PHASES = ("step", park_moments, park, "export", unpark, "score")
