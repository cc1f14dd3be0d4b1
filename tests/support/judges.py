"""An OpenAI endpoint on loopback that says what a test tells it to."""

import json

from tests.support.servers import _Server


class StandInJudge(_Server):
    """An answer is text, or an HTTP status. The last repeats."""

    def __init__(self, *answers):
        super().__init__()
        self.answers, self.asked = answers, []

    def respond(self, line, query, headers, body):
        answer = self.answers[min(len(self.asked), len(self.answers) - 1)]
        self.asked.append([message["content"] for message in json.loads(body)["messages"]])
        if isinstance(answer, int):
            return answer, {
                "error": {"message": "This model's maximum context length is 9" if answer == 400 else "out of order"}
            }
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        return 200, {"choices": [choice]}, {"content-type": "application/json"}
