"""A real KServe server for a linear model, on loopback. Usage: kserve_app.py WEIGHTS.npz PORT"""

import sys

import kserve
import numpy as np
import uvicorn
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer
from kserve.utils.utils import get_predict_input, get_predict_response

STORED = dict(np.load(sys.argv[1]))


class Linear(kserve.Model):
    def predict(self, payload, headers=None):
        batch = np.asarray(get_predict_input(payload), dtype=np.float32)
        scores = batch.reshape(len(batch), -1) @ STORED["weights"].T + STORED["bias"]
        return get_predict_response(payload, scores, self.name)


model, models = Linear("m"), kserve.ModelRepository()
model.ready = True
models.update(model)
server = RESTServer(app, DataPlane(models), ModelRepositoryExtension(models), 0)
server.create_application()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
