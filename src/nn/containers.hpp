// Modules that hold a list of others.
#pragma once
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/module.hpp"

namespace torshq::nn {

// Children are named "0", "1" and so on, unless they are given a name.
class ModuleList : public Module {
 public:
  explicit ModuleList(const std::vector<std::shared_ptr<Module>>& modules = {});

  template <class Child, class... Args>
  Child& append(Args&&... args) {
    return add<Child>(std::to_string(size()), std::forward<Args>(args)...);
  }
  Module& append(std::shared_ptr<Module> child) { return adopt(std::to_string(size()), std::move(child)); }
  template <class Child, class... Args>
  Child& add(const std::string& name, Args&&... args) {
    return static_cast<Child&>(adopt(name, std::make_shared<Child>(std::forward<Args>(args)...)));
  }
  Module& adopt(const std::string& name, std::shared_ptr<Module> child);

  std::size_t size() const { return items_.size(); }
  Module& operator[](std::size_t index) const;
  std::vector<Module*>::const_iterator begin() const { return items_.begin(); }
  std::vector<Module*>::const_iterator end() const { return items_.end(); }

 private:
  std::vector<Module*> items_;
};

// The first child takes every input, each later one the first output of the one before, and the last gives every
// output.
class Sequential : public ModuleList {
 public:
  using ModuleList::ModuleList;

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward; }
};

}  // namespace torshq::nn
