/** A first-in, first-out queue, linked through each item's own `next`. A long array's `shift` would be slow. */
export class Queue<Item extends { next?: Item | undefined }> {
  first: Item | undefined = undefined;
  private last: Item | undefined = undefined;

  push(item: Item): void {
    if (this.first) this.last!.next = item;
    else this.first = item;
    this.last = item;
  }

  shift(): Item | undefined {
    const item = this.first;
    this.first = item?.next;
    if (!this.first) this.last = undefined;
    return item;
  }
}
