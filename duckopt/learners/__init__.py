"""The public learners. They import the engine only when they fit or score."""

# Each learner's module. Released pickles name these, so the classes cannot move.
LEARNERS = {
    "OptimalTreeClassifier": "duckopt.learners.optimal_classifier",
    "OptimalTreeRegressor": "duckopt.learners.optimal_regressor",
    "OptimalTreeMultiClassifier": "duckopt.learners.optimal_multi",
    "OptimalTreeMultiRegressor": "duckopt.learners.optimal_multi",
    "OptimalTreeSurvivalLearner": "duckopt.learners.optimal_survival",
    "OptimalTreePrescriptionMinimizer": "duckopt.learners.optimal_prescription",
    "OptimalTreePrescriptionMaximizer": "duckopt.learners.optimal_prescription",
    "OptimalTreePolicyMinimizer": "duckopt.learners.optimal_policy",
    "OptimalTreePolicyMaximizer": "duckopt.learners.optimal_policy",
    "DecisionTreeClassifier": "duckopt.learners.cart",
    "DecisionTreeRegressor": "duckopt.learners.cart",
    "RandomForestClassifier": "duckopt.learners.forest",
    "RandomForestRegressor": "duckopt.learners.forest",
    "GradientBoostingClassifier": "duckopt.learners.boosting",
    "GradientBoostingRegressor": "duckopt.learners.boosting",
    "AdaBoostClassifier": "duckopt.learners.adaboost",
}
