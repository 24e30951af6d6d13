"""from_onnx on LightGBM's and XGBoost's models, judged by those libraries."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from tensorops.convert import from_onnx

INPUTS = [("features", FloatTensorType([None, 6]))]


def draw(rows):
    random = np.random.default_rng(rows)
    features = random.normal(size=(rows, 6)).astype(np.float32)
    return np.where(random.random(features.shape) < 0.1, np.float32("nan"), features)


FEATURES = draw(400)
GRADES = np.digitize(np.nansum(FEATURES[:, :3], axis=1), [-1, 0, 1])


def lightgbm_ranker():
    ranker = lightgbm.LGBMRanker(n_estimators=20, n_jobs=1, verbose=-1)
    ranker.fit(FEATURES, GRADES, group=[20] * 20)
    return onnxmltools.convert_lightgbm(ranker.booster_, initial_types=INPUTS), ranker.predict


def xgboost_ranker():
    ranker = xgboost.XGBRanker(n_estimators=20, n_jobs=1).fit(FEATURES, GRADES, group=[20] * 20)
    # onnxmltools refuses a ranker, and takes its booster for a classifier's.
    regressor = xgboost.XGBRegressor()
    regressor.load_model(ranker.get_booster().save_raw())
    return onnxmltools.convert_xgboost(regressor, initial_types=INPUTS), ranker.predict


def lightgbm_classifier():
    model = lightgbm.LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(FEATURES, GRADES)
    return onnxmltools.convert_lightgbm(model, initial_types=INPUTS), model.predict_proba


@pytest.mark.parametrize("make", [lightgbm_ranker, xgboost_ranker, lightgbm_classifier])
def test_trees_give_their_librarys_scores(client, make):
    model, predict = make()
    bundle = from_onnx(model.SerializeToString(), {"features": draw(10)})
    assert "split between threads" in str(bundle)
    client.publish("trees", bundle)
    for rows in 1, 7, 300:
        outputs = client.run_pipeline("trees", {"features": draw(rows)}).outputs
        expected = predict(draw(rows)).reshape(rows, -1)
        np.testing.assert_allclose(outputs[model.graph.output[-1].name], expected, 1e-4, 1e-5)
