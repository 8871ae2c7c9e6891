#include "nn/containers.hpp"

namespace torshq::nn {

ModuleList::ModuleList(const std::vector<std::shared_ptr<Module>>& modules) {
  for (const std::shared_ptr<Module>& child : modules) append(child);
}

Module& ModuleList::adopt(const std::string& name, std::shared_ptr<Module> child) {
  items_.reserve(size() + 1);  // so that the two lists never disagree
  return *items_.emplace_back(&Module::adopt(name, std::move(child)));
}

Module& ModuleList::operator[](std::size_t index) const {
  if (index >= size()) detail::fail("ModuleList: there is no module ", index, " among ", size());
  return *items_[index];
}

Tensors Sequential::forward_many(const Tensors& inputs) {
  Tensors values = inputs;
  for (std::size_t index = 0; index < size(); ++index) {
    if (index > 0 && values.size() > 1) values.resize(1);
    values = (*this)[index].call(values);
  }
  return values;
}

}  // namespace torshq::nn
