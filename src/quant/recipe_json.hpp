// Recipes as JSON values, for documents that hold one.
#pragma once
#include "io/json.hpp"
#include "quant/recipe.hpp"

namespace torshq::detail {

Json json_of(const Precision& precision);
Json json_of(const Repairs& repairs);
Json json_of(const Recipe& recipe);
Recipe recipe_from(const Json& json);

}  // namespace torshq::detail
