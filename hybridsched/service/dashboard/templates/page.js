const hybridsched = {
  painted: {},

  connect(panels) {
    document.addEventListener("click", (event) => {
      const job = event.target.dataset?.cancel
      if (job && confirm(`Cancel job ${job}?`)) panels.tags = [job, Date.now()]
    })
    this.paint(panels)
    document.body.classList.add("live")
  },

  // The first pause is for browsers that close the socket when the user follows a link.
  awaitService() {
    document.body.classList.remove("live")
    const ask = async () => {
      document.getElementById("lost").hidden = false
      const answer = await fetch("health").catch(() => null)
      if (answer?.ok) location.reload()
      else setTimeout(ask, 1000)
    }
    setTimeout(ask, 1000)
  },

  paint(panels) {
    for (const [id, [html]] of Object.entries(panels.data)) {
      if (this.painted[id] === html) continue
      this.painted[id] = html
      const next = document.createElement("div")
      next.innerHTML = html // the server has escaped it
      for (const time of next.querySelectorAll("time")) time.textContent = this.local(time.dateTime)
      this.morph(document.getElementById(id), next)
    }
  },

  local(moment) {
    const date = new Date(moment)
    const isToday = date.toDateString() === new Date().toDateString()
    return isToday ? date.toLocaleTimeString() : date.toLocaleString()
  },

  // Nodes are kept where they can be, so that an update spoils no click or selection. A row is
  // never reused for another job, whose cancel button would then slip under the pointer.
  morph(old, next) {
    const wanted = [...next.childNodes]
    wanted.forEach((node, i) => {
      const kept = old.childNodes[i]
      if (!kept) {
        old.append(node)
      } else if (kept.nodeName !== node.nodeName || kept.dataset?.job !== node.dataset?.job) {
        kept.replaceWith(node)
      } else if (node.nodeType !== Node.ELEMENT_NODE) {
        if (kept.data !== node.data) kept.data = node.data
      } else if (!kept.isEqualNode(node)) {
        for (const name of kept.getAttributeNames()) {
          if (!node.hasAttribute(name)) kept.removeAttribute(name)
        }
        for (const { name, value } of node.attributes) kept.setAttribute(name, value)
        this.morph(kept, node)
      }
    })
    while (old.childNodes.length > wanted.length) old.lastChild.remove()
  },
}
