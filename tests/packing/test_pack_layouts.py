"""Sources in the shapes of well-known datasets: each is read right, or refused with a command for each reading."""

import gzip
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
from packlib import make, read

import fastshard
from fastshard.cli.main import main

THREE = "1.jpg 2.jpg 3.jpg"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def coco(annotations, names=("1.jpg", "2.jpg"), **more):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names, 7)]
    return json.dumps({"info": {}, "images": images, "annotations": annotations, **more})


def described(folder):
    """Each sample's label, with its name if it has one, and its caption; else its fields."""
    names = json.loads(path.read_text()) if (path := folder / "classes.json").exists() else []
    for sample in read(folder).values():
        words = []
        if "cls" in sample:
            words.append(sample["cls"].decode() + (f"={names[int(sample['cls'])]}" if names else ""))
        words += [sample[field].decode() for field in ("labels.json", "txt") if field in sample]
        yield " ".join(words) or "+".join(sample)


def result():
    """As "train: 0=cat; 1=dog | test: jpg"."""
    folders = sorted({path.parent for path in Path("../out").rglob("*.tar")})
    return " | ".join(f"{folder.name}: ".removeprefix("out: ") + "; ".join(described(folder)) for folder in folders)


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def lay_out(files, texts):
        encoded = {name: text if isinstance(text, bytes) else text.encode() for name, text in texts.items()}
        monkeypatch.chdir(make(make(tmp_path / "in", files.split()), encoded))

    return lay_out


def pack(command):
    return main(["pack", "--no-shuffle", *shlex.split(command), "../out"])


# fmt: off
CLEAR = {
    "intel scenes": (".", "seg_train/seg_train/ice/1.jpg seg_train/seg_train/sea/2.jpg seg_test/seg_test/sea/3.jpg "
                     "seg_pred/seg_pred/4.jpg", {}, "seg_pred: jpg | seg_test: 1=sea | seg_train: 0=ice; 1=sea"),
    "cats and dogs":
                      (".", "data/training_set/cats/1.jpg data/training_set/dogs/2.jpg data/test_set/dogs/3.jpg",
                      {"data/README.txt": "Have fun."}, "test_set: 1=dogs | training_set: 0=cats; 1=dogs"),
    "coco images": (".", "train2017/1.jpg val2017/2.jpg", {}, "train2017: jpg | val2017: jpg"),
    "unlabelled test": (".", "Train/a/1.jpg Train/b/2.jpg Test/unknown/3.jpg", {}, "Test: jpg | Train: 0=a; 1=b"),
    "splits inside classes": (".", "a/train/1.jpg a/test/2.jpg b/train/3.jpg", {}, "test: 0=a | train: 0=a; 1=b"),
    "a train is a vehicle": (".", "bus/1.jpg car/2.jpg train/3.jpg", {}, "0=bus; 1=car; 2=train"),
    "imagenet by name": (".", "a/1.jpg b/2.jpg bullet_train/3.jpg c/4.jpg d/5.jpg test_tube/6.jpg", {},
                         "0=a; 1=b; 2=bullet_train; 3=c; 4=d; 5=test_tube"),
    "a wrapper": (".", "flower_photos/daisy/1.jpg flower_photos/rose/2.jpg", {"flower_photos/LICENSE.txt": "CC-BY"},
                  "0=daisy; 1=rose"),
    "numbered folders": (".", "1/a.jpg 10/b.jpg 2/c.jpg", {}, "1=1; 10=10; 2=2"),
    "pet images": (".", "Cat/0.jpg Cat/1.jpg Dog/0.jpg Dog/1.jpg", {}, "0=Cat; 0=Cat; 1=Dog; 1=Dog"),
    "yolo": (".", "images/train/1.jpg images/val/2.jpg", {"labels/train/1.txt": "0 .5 .5 1 1", "labels/val/2.txt": "",
             "data.yaml": "nc: 1"}, "train: images.jpg+labels.txt | val: images.jpg+labels.txt"),
    "roboflow": (".", "train/images/1.jpg valid/images/2.jpg", {"train/labels/1.txt": "0 1",
                 "valid/labels/2.txt": "1 1"},
                 "train: images.jpg+labels.txt | valid: images.jpg+labels.txt"),
    "ade20k": (".", "images/training/1.jpg annotations/training/1.png images/validation/2.jpg "
               "annotations/validation/2.png", {},
               "training: annotations.png+images.jpg | validation: annotations.png+images.jpg"),
    "unpacked shards": (".", "a/1.jpg b/2.jpg", {"a/1.cls": "7", "b/2.cls": "3"}, "7; 3"),
    "dog breeds": (".", "train/0a.jpg train/0c.jpg test/0d.jpg", {"labels.csv": "id,breed\n0a,pug\n0c,dingo\n",
                   "sample_submission.csv": "id,pug,dingo\n0d,.5,.5\n"}, "test: jpg | train: 1=pug; 0=dingo"),
    "cifar on kaggle": ("trainLabels.csv", "train/1.png train/2.png test/1.png test/2.png",
                        {"trainLabels.csv": "id,label\n1,frog\n2,cat\n"}, "1=frog; 0=cat"),
    "aptos": (".", "train_images/a.png train_images/b.png test_images/c.png",
              {"train.csv": "id_code,diagnosis\na,2\nb,4\n", "test.csv": "id_code\nc\n"}, "test: png | train: 2; 4"),
    "cassava": (".", "train_images/1.jpg train_images/2.jpg", {"train.csv": "image_id,label\n1.jpg,3\n2.jpg,0\n",
                "label_num_to_disease_map.json": '{"0": "CBB"}'}, "3; 0"),
    "ids that equal labels": ("l.csv", "0.jpg 1.jpg 2.jpg", {"l.csv": ",id,label\n0,2,0\n1,0,1\n2,1,1\n"}, "0; 1; 1"),
    "ham10000": ("m.csv --label-column dx", "part_1/I_1.jpg part_2/I_2.jpg",
                 {"m.csv": "lesion_id,image_id,dx,sex\nH_1,I_1,nv,f\nH_2,I_2,mel,m\n"}, "1=nv; 0=mel"),
    "urbansound": ("metadata/u.csv", "audio/fold1/a.wav audio/fold2/b.wav", {"metadata/u.csv":
                   "slice_file_name,fold,classID,class\na.wav,1,1,dog\nb.wav,2,0,siren\n"}, "1=dog; 0=siren"),
    "a folder in another column": ("l.csv", "cat/1.jpg dog/1.jpg", {"l.csv": "file,label\n1.jpg,dog\n1.jpg,cat\n"},
                                   "1=dog; 0=cat"),
    "another machine's paths": ("l.csv", "img/1.jpg img/2.jpg",
                                {"l.csv": "path,label\nC:\\me\\img\\1.jpg,a\n/content/img/2.jpg,b\n"}, "0=a; 1=b"),
    "food-101": (".", "images/pie/1.jpg images/pie/2.jpg images/soup/3.jpg images/soup/4.jpg",
                 {"meta/train.txt": "pie/1\nsoup/3\n", "meta/test.txt": "soup/4\n", "meta/classes.txt": "pie\nsoup\n"},
                 "test: 1=soup | train: 0=pie; 1=soup"),
    "pascal voc": (".", "JPEGImages/1.jpg JPEGImages/2.jpg Annotations/1.xml Annotations/2.xml",
                   {"ImageSets/Main/train.txt": "1\n", "ImageSets/Main/val.txt": "2\n"},
                   "train: annotations.xml+jpegimages.jpg | val: annotations.xml+jpegimages.jpg"),
    "speech commands": (".", "no/a.wav no/b.wav yes/a.wav yes/b.wav", {"testing_list.txt": "yes/a.wav\n"},
                        "testing: 1=yes | train: 0=no; 0=no; 1=yes"),
    "paths alone": ("meta/train.txt", "images/pie/1.jpg images/soup/3.jpg", {"meta/train.txt": "pie/1\nsoup/3\n"},
                    "0=pie; 1=soup"),
    "cub": (".", "images/001.A/a.jpg images/002.B/b.jpg", {"images.txt": "1 001.A/a.jpg\n2 002.B/b.jpg\n"},
            "0=001.A; 1=002.B"),
    "imdb": (".", "train/neg/1.txt train/pos/2.txt test/pos/3.txt imdb.vocab", {},
             "test: 1=pos test/pos/3.txt | train: 0=neg train/neg/1.txt; 1=pos train/pos/2.txt"),
    "places": ("l.txt", "d/a/out/1.jpg d/b/out/1.jpg", {"l.txt": "/a/out/1.jpg 4\n/b/out/1.jpg 9\n"}, "4; 9"),
    "mxnet": ("l.lst", THREE, {"l.lst": "0\t5.0\t1.jpg\n1\t3.0\t2.jpg\n"}, "5; 3"),
    "a class and its box": ("l.csv", THREE, {"l.csv": "ImageId,PredictionString\n1,n01 4 5 60 70\n"}, "0=n01"),
    "tiny imagenet": (". --label-column 2", "train/n1/images/n1_0.JPEG train/n2/images/n2_0.JPEG val/images/val_0.JPEG "
                      "test/images/test_0.JPEG", {"val/val_annotations.txt": "val_0.JPEG\tn2\t0\t32\t44\t62\n",
                      "wnids.txt": "n1\nn2\n"}, "test: jpg | train: 0=n1; 1=n2 | val: 1=n2"),
    "gtsrb": (".", "00000/a.png 00001/b.png", {"00000/GT-00000.csv": "Filename;Width;ClassId\na.png;29;0\n",
              "00001/GT-00001.csv": "Filename;Width;ClassId\nb.png;30;1\n"}, "0; 1"),
    "birds": ("birds.csv", "train/A/1.jpg train/B/1.jpg valid/B/1.jpg", {"birds.csv":
              "class id,filepaths,labels,data set\n1.0,train/A/1.jpg,A,train\n0.0,train/B/1.jpg,B,train\n"
              "0.0,valid/B/1.jpg,B,valid\n"}, "train: 1=A; 0=B | valid: 0=B"),
    "several lists": ("train.csv val.csv", THREE, {"train.csv": "file,label\n1.jpg,a\n2.jpg,b\n",
                      "val.csv": "file,label\n3.jpg,b\n"}, "train: 0=a; 1=b | val: 1=b"),
    "a split without labels": ("l.csv", THREE,
                               {"l.csv": "file,label,split\n1.jpg,a,train\n2.jpg,,train\n3.jpg,,test\n"},
                               "test: jpg | train: 0=a"),
    "given classes": ("val.csv --classes c.json", THREE, {"val.csv": "file,label\n1.jpg,ant\n2.jpg,cow\n",
                      "c.json": '{"cow": 0, "bee": 1, "ant": 2}'}, "2=ant; 0=cow"),
    "given classes for folders": ("x --classes c.txt", "x/1/a.jpg x/2/b.jpg", {"c.txt": "1\r\n10\r\n2\r\n"},
                                  "0=1; 2=2"),
    "given classes for numbers": ("l.csv --classes c.txt", THREE, {"l.csv": "file,target,category\n1.jpg,0,dog\n",
                                  "c.txt": "cat\ndog\n"}, "1=dog"),
    "sizes of class folders' files": (".", "a/1.jpg b/2.jpg", {"l.csv": "file,width\na/1.jpg,8\nb/2.jpg,8\n"},
                                      "0=a; 1=b"),
    "splits as people type them": ("l.csv", THREE, {"l.csv": "file,set\n1.jpg,Train\n2.jpg,train.\n3.jpg,TEST\n"},
                                   "test: jpg | train: jpg; jpg"),
    "files by class": ("l.json", THREE, {"l.json": '{"dog": ["1.jpg"], "cat": ["2.jpg"]}'}, "1=dog; 0=cat"),
    "code": ("d.jsonl", "README.md", {"d.jsonl": lines({"path": "README.md", "content": "a"},
             {"path": "b.py", "content": "b"})}, "a; b"),
    "person search": (".", "train/1.jpg query/2.jpg gallery/3.jpg", {}, "gallery: jpg | query: jpg | train: jpg"),
    "a class in each split": (".", "train/cat/1.jpg val/dog/2.jpg", {}, "train: 0=cat | val: 1=dog"),
    "whales": ("l.csv", THREE, {"l.csv": "Image,Id\n1.jpg,w_f\n2.jpg,new\n3.jpg,w_f\n"}, "1=w_f; 0=new; 1=w_f"),
    "any number of labels": ("l.txt", THREE, {"l.txt": "1.jpg 1 4\n2.jpg 2\n"}, "[1, 4]; [2]"),
    "every choice made": ("l.txt --delimiter : --header --file-column 2 --label-column y --split-column s", THREE,
                          {"l.txt": "s:f:y\na:1.jpg:4\nb:2.jpg:5\n"}, "a: 4 | b: 5"),
    "no header": ("l.csv --no-header --no-splits --label-column 2", THREE,
                  {"l.csv": "gone,a,train\n1.jpg,b,train\n2.jpg,c,test\n"}, "0=b; 1=c"),
    "leading zeros": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,00712\n2.jpg,712\n"}, "0=00712; 1=712"),
    "namibia": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,EU\n2.jpg,NA\n"}, "0=EU; 1=NA"),
    "a missing number": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,4\n2.jpg,NA\n"}, "4"),
    "protein atlas": ("l.csv", THREE, {"l.csv": "Id,Target\n1.jpg,16 0\n2.jpg,5\n"}, "[16, 0]; [5]"),
    "chest x-rays": ("l.csv", THREE, {"l.csv":
                     "Image Index,Finding Labels,Age\n1.jpg,Mass|Edema,5\n2.jpg,No Finding,7\n3.jpg,Edema,9\n"},
                     "[1, 0]; [2]; [0]"),
    "a list that pandas wrote": ("l.csv", THREE, {"l.csv": "file,labels\n1.jpg,\"['b', 'a']\"\n2.jpg,[]\n"},
                                 "[1, 0]; []"),
    "names of several words": ("l.csv", THREE,
                               {"l.csv": "file,label\n1.jpg,golden retriever\n2.jpg,labrador retriever\n"},
                               "0=golden retriever; 1=labrador retriever"),
    "caffe": ("train.txt", "n1/a.JPEG n2/b.JPEG", {"train.txt": "n1/a.JPEG 7\r\nn2/b.JPEG 1\r\n"}, "7; 1"),
    "spaces in paths": ("l.txt", "", {"a b/c d.wav": "x", "e.wav": "y", "l.txt": "a b/c d.wav 3\ne.wav 4\n"}, "3; 4"),
    "the label first": ("l.txt", THREE, {"l.txt": "4 1.jpg\n5 2.jpg\n"}, "4; 5"),
    "celeba": ("attr.txt --label-column Male", THREE,
               {"attr.txt": "2\nBald Male Young\n1.jpg -1  1 1\n2.jpg  1 -1 1\n"},
               "1; -1"),
    "librispeech": (".", "19/198/19-198-0.flac 19/198/19-198-1.flac 26/495/26-495-0.flac",
                    {"19/198/19-198.trans.txt": "19-198-0 NORTHANGER ABBEY\n19-198-1 THIS LITTLE WORK\n",
                     "26/495/26-495.trans.txt": "26-495-0 IN THE YEAR\n"},
                    "NORTHANGER ABBEY; THIS LITTLE WORK; IN THE YEAR"),
    "ljspeech": ("metadata.csv --caption-column 3", "wavs/LJ-1.wav wavs/LJ-2.wav",
                 {"metadata.csv": 'LJ-1|"In 1, yes|"In one, yes\nLJ-2|so 2" it is|so two" it is\n'},
                 '"In one, yes; so two" it is'),
    "common voice": ("train.tsv", "clips/a.mp3 clips/b.mp3", {"train.tsv": "client_id\tpath\tsentence\tup_votes\tage\n"
                     'x\ta.mp3\t"No," she said.\t2\t\ny\tb.mp3\t"Who?"\t3\t\n'}, '"No," she said.; "Who?"'),
    "tabs that pandas wrote": ("l.tsv", THREE, {"l.tsv": 'file\ttext\n1.jpg\t"""No"", she said"\n2.jpg\tyes\n'},
                               '"No", she said; yes'),
    "unicode text": ("l.txt", THREE, {"l.txt": 'file\ttext\r\n1.jpg\t"thé, vert"\r\n2.jpg\tcafé\r\n'.encode("utf-16")},
                     "thé, vert; café"),
    "open_clip": ("l.csv", THREE, {"l.csv": "filepath\ttitle\n1.jpg\tred shoes\n2.jpg\tsunset\n"}, "red shoes; sunset"),
    "unspaced sentences": ("l.csv", THREE, {"l.csv": "1.jpg,一只猫在草地上\n2.jpg,海边的日落很美\n"},
                           "一只猫在草地上; 海边的日落很美"),
    "flickr8k": ("Flickr8k.token.txt", "Images/1.jpg",
                 {"Flickr8k.token.txt": "1.jpg#0\tA dog runs .\n1.jpg#1\tA pet sits .\n"},
                 "A dog runs .; A pet sits ."),
    "flickr30k": (". --repeats merge", "images/1.jpg", {"results.csv":
                  "image_name| comment_number| comment\n1.jpg| 0| Two men .\n1.jpg| 1| Men, two .\n"},
                  "Two men .\nMen, two ."),
    "compressed": ("l.csv.gz", THREE, {"l.csv.gz": gzip.compress(b"file,label\n1.jpg,a\n2.jpg,b\n")}, "0=a; 1=b"),
    "hub image folder": (".", "train/1.jpg test/1.jpg", {f"{split}/metadata.jsonl": lines({"file_name": "1.jpg",
                         "text": split})
                         for split in ("train", "test")}, "test: test | train: train"),
    "nemo": ("m.json", "a.wav b.wav", {"m.json": lines({"audio_filepath": "a.wav", "duration": 1.5, "text": "hi"},
             {"audio_filepath": "b.wav", "duration": 2, "text": "ho"})}, "hi; ho"),
    "a json array": ("l.json", THREE, {"l.json": json.dumps([{"image": "1.jpg", "caption": ["a", "b"]}], indent=1)},
                     "a; b"),
    "a json mapping": ("l.json", THREE, {"l.json": '{"1.jpg": "A cat asleep.", "2.jpg": "A dog."}'},
                       "A cat asleep.; A dog."),
    "stylegan": (".", "00000/1.png 00001/2.png",
                 {"dataset.json": '{"labels": [["00000/1.png", 6], ["00001/2.png", 9]]}'},
                 "6; 9"),
    "karpathy": ("d.json", "val2014/1.jpg train2014/2.jpg", {"d.json": json.dumps({"dataset": "coco", "images": [
                 {"filepath": folder, "filename": name, "split": split, "sentences": [{"tokens": [], "raw": split}]}
                 for folder, name, split in [("val2014", "1.jpg", "test"), ("train2014", "2.jpg", "train")]]})},
                 "test: test | train: train"),
    "coco captions": ("annotations/captions_val2017.json", "val2017/1.jpg val2017/2.jpg",
                      {"annotations/captions_val2017.json":
                      coco([{"image_id": 8, "caption": "b"}, {"image_id": 7, "caption": "a"}, {"image_id": 8,
                      "caption": "c"}])},
                      "a; b; c"),
    "coco boxes": ("i.json", THREE, {"i.json": coco([{"image_id": 7, "category_id": 3, "bbox": [0, 0, 1, 1]}])},
                   "jpg+json; jpg+json"),
    "inaturalist": ("t.json", THREE, {"t.json": coco([{"image_id": 7, "category_id": 1}, {"image_id": 8,
                    "category_id": 0}],
                    categories=[{"id": 0, "name": "oak"}, {"id": 1, "name": "elm"}])}, "1=elm; 0=oak"),
    "documents": ("d.jsonl", "", {"d.jsonl": lines({"text": "One.", "id": 1}, {"text": "Two.", "id": 2})},
                  "One.; Two."),
    "instructions": ("d.json", "", {"d.json": json.dumps([{"instruction": "Add.", "output": "2"}])}, "json"),
    "reviews": (".", "", {"train.csv": "text,label\nGood.,pos\nBad.,neg\n", "test.csv": "text,label\nFine.,pos\n"},
                "test: 1=pos Fine. | train: 1=pos Good.; 0=neg Bad."),
    "boxes in folders": (".", "train/n1/images/1.JPEG train/n2/images/2.JPEG val/images/3.JPEG test/images/4.JPEG",
                      {"train/n1/n1_boxes.txt": "1.JPEG\t0\t9\t63\t58\n",
                       "train/n2/n2_boxes.txt": "2.JPEG\t1\t9\t63\t58\n",
                       "val/val_annotations.txt": "3.JPEG\tn2\t0\t32\t44\t62\n"},
                      "test: jpg | train: 0=n1; 1=n2 | val: 1=n2"),
    "sun397": ("l.txt", "a/abbey/1.jpg a/inn/outdoor/2.jpg b/bar/outdoor/3.jpg",
               {"l.txt": "/a/abbey/1.jpg\n/a/inn/outdoor/2.jpg\n/b/bar/outdoor/3.jpg\n"},
               "0=a/abbey; 1=a/inn/outdoor; 2=b/bar/outdoor"),
    "ucf101": (".", "v/Ski/a.avi v/Ski/b.avi v/Row/c.avi v/Row/d.avi",
               {"train.txt": "Ski/a.avi 1\r\nRow/c.avi 2\r\n", "test.txt": "Ski/b.avi\r\nRow/d.avi\r\n"},
               "test: 1; 2 | train: 1; 2"),
    "places categories": (".", "d/a/inn/01.jpg d/b/bar/01.jpg", {"train.txt": "/a/inn/01.jpg 0\n/b/bar/01.jpg 1\n",
                          "categories.txt": "/a/inn 0\n/b/bar 1\n"}, "0; 1"),
    "splits beside labels": (".", THREE, {"entry.csv": "file,label\n1.jpg,a\n2.jpg,b\n3.jpg,b\n",
                             "x.train.txt": "1.jpg\n3.jpg\n", "x.test.txt": "2.jpg\n"}, "test: 1=b | train: 0=a; 1=b"),
    "test images without masks": (".", "train/images/1.png train/masks/1.png test/images/2.png", {},
                                  "test: png | train: images.png+masks.png"),
    "count on top": ("l.txt --label-column Male", "01.jpg 02.jpg",
                     {"l.txt": "2\nBald Male\n01.jpg -1  1\n02.jpg  1 -1\n"},
               "1; -1"),
    "comments below the header": ("l.txt", "a_1.jpg b_1.jpg",
                                  {"l.txt": "#Image CLASS-ID\n#ID: 1:37\na_1 1\nb_1 5\n"}, "1; 5"),
    "a renamed top folder": ("l.csv", "p/1.jpg q/1.jpg", {"l.csv": "Path,label\nv1.0/p/1.jpg,4\nv1.0/q/1.jpg,2\n"},
                             "4; 2"),
    "names in another case": ("l.csv", THREE, {"l.csv": "file,label\n1.JPG,4\n2.jpg,5\n3.jpg,6\n"}, "4; 5; 6"),
    "durations": ("l.tsv", "a.mp3", {"l.tsv": "clip\tduration[ms]\na.mp3\t3000\n"}, "json+mp3"),
    "a row cut short": ("l.csv", THREE, {"l.csv": "image| n| comment\n1.jpg| 0| Men .\n2.jpg| 4 A dog .\n"}, "Men ."),
    "food-101 json": ("meta/train.json", "images/pie/a.jpg images/egg/b.jpg",
                      {"meta/train.json": '{"pie": ["pie/a"], "egg": ["egg/b"]}'}, "1=pie; 0=egg"),
    "news without a header": ("l.csv --file-column '' --label-column 1 --caption-column 2", "",
                        {"l.csv": '"3","Oil is up."\n"4","Chips are down."\n'}, "3 Oil is up.; 4 Chips are down."),
    "conceptual captions": ("l.tsv --file-column '' --caption-column 1", "",
                            {"l.tsv": "a bus\thttp://x.invalid/1\nrain, again\thttp://x.invalid/2\n"},
                            "a bus; rain, again"),
    "attributes": ("l.csv --label-column '*'", THREE,
                   {"l.csv": "file,bald,male\n1.jpg,1,1\n2.jpg,-1,1\n3.jpg,-1,-1\n"},
                   "[0, 1]; [1]; []"),
    "a split in each list": ("a.csv b.csv", THREE, {"a.csv": "file,label,split\n1.jpg,5,train\n",
                             "b.csv": "file,label,split\n2.jpg,6,test\n"}, "test: 6 | train: 5"),
    "a split in each table": ("a.jsonl b.jsonl", "", {"a.jsonl": lines({"text": "a", "part": "train"}),
                              "b.jsonl": lines({"text": "b", "part": "test"})}, "test: b | train: a"),
    "a second array": ("l.json", THREE, {"l.json": json.dumps({"data": [{"file": "1.jpg", "label": 4}],
                       "test": [{"file": "2.jpg", "label": 5}], "categories": [{"id": 4}]})}, "data: 4 | test: 5"),
    "parallel arrays": ("l.json", "a/1.jpg b/2.jpg", {"l.json": json.dumps({"images": ["a/1.jpg", "b/2.jpg"],
                        "labels": [7, 7], "classes": ["x", "y", "z"]})}, "7; 7"),
    "parallel lists of labels": ("l.json", THREE, {"l.json": json.dumps({"labels": [[1, 2], [3]],
                                 "files": ["1.jpg", "2.jpg"]})}, "[1, 2]; [3]"),
    "parallel documents": ("l.json", "", {"l.json": '{"text": ["a", "b"], "label": [3, 1]}'}, "3 a; 1 b"),
    "pandas' split": ("l.json", THREE, {"l.json": json.dumps({"columns": ["file", "label"], "index": [0, 1],
                      "data": [["1.jpg", 8], ["2.jpg", 3]]})}, "8; 3"),
    "coco ids as text": ("c.json", THREE, {"c.json": coco([{"image_id": "7", "caption": "a"},
                         {"image_id": "008", "caption": "b"}])}, "a; b"),
    "merged cells": ("l.csv --repeats merge", THREE, {"l.csv": "file,label\n1.jpg,a|b\n1.jpg,c|a\n2.jpg,b\n"},
                     "[0, 1, 2]; [1]"),
    "merged lists": ("l.jsonl --repeats merge", THREE, {"l.jsonl": lines({"file": "1.jpg", "label": ["a|b"]},
                     {"file": "1.jpg", "label": ["c"]})}, "[0, 1]"),
    "a document without text": ("d.jsonl", "", {"d.jsonl": lines({"text": "a"}, {"text": None}, {"n": 1})}, "a"),
    "a book in a cell": ("d.csv", "", {"d.csv": 'text,label\n"' + "a b\n" * 50_000 + 'c",1\n'},
                         "1 " + "a b\n" * 50_000 + "c"),
    "open images merged": ("l.csv --presence-column Confidence --repeats merge", THREE, {"l.csv":
                           "ImageID,LabelName,Confidence\n1,a,0\n1,b,1\n1,c,1\n2,b,0\n"}, "[1, 2]; []"),
}

# With the result of each printed command, in their order.
AMBIGUOUS = {
    "a name against a column": ("train.csv val.csv", THREE, {"train.csv": "file,label,split\n1.jpg,5,test\n",
                                "val.csv": "file,label,split\n2.jpg,6,val\n"}, "split: 'test'",
                                ["test: 5 | val: 6", "train: 5 | val: 6"]),
    "trains, then a bus": ("d.jsonl", "", {"d.jsonl": lines(*[{"text": "a", "by": "train"}] * 200,
                           {"text": "b", "by": "bus"})}, "bus",
                           ["bus: b | train: " + "; ".join("a" * 200), "; ".join("a" * 200 + "b")]),
    "arrays of files": ("l.json", "1.jpg 1.png", {"l.json": '{"images": ["1.jpg"], "masks": ["1.png"]}'}, "1.png",
                        ["images.jpg+masks.png", "0=images; 1=masks"]),
    "open images": ("l.csv", THREE, {"l.csv": "ImageID,Source,LabelName,Confidence\n1,v,/m/a,0\n2,v,/m/b,1\n"},
                    "Confidence: '0'", ["1=/m/b", "0=/m/a; 1=/m/b"]),
    "denied documents": ("d.jsonl", "", {"d.jsonl": lines({"text": "a", "label": 4, "present": False},
                         {"text": "b", "label": 5, "present": True})}, "False", ["5 b", "4 a; 5 b"]),
    "row numbers": ("l.txt", THREE, {"l.txt": "1.jpg 0\n2.jpg 1\n3.jpg 2\n"}, "'2'",
                    ["0; 1; 2", "jpg+json; jpg+json; jpg+json"]),
    "two levels": (".", "greek/a/1.png greek/b/2.png latin/a/3.png latin/c/4.png", {}, "greek/a/1.png",
                   ["0=greek; 0=greek; 1=latin; 1=latin", "0=greek/a; 1=greek/b; 2=latin/a; 3=latin/c",
                   "png; png; png; png"]),
    "years": (".", "1999/a.jpg 2020/b.jpg", {}, "2020", ["0=1999; 1=2020", "1999=1999; 2020=2020"]),
    "portions": (".", "part_1/a.jpg part_2/b.jpg", {}, "part_2/b.jpg", ["0=part_1; 1=part_2", "jpg; jpg"]),
    "pairs": (".", "train/low/1.png train/high/1.png test/low/2.png test/high/2.png", {}, "test/high/2.png",
              ["test: high.png+low.png | train: high.png+low.png", "test: 0=high; 1=low | train: 0=high; 1=low",
               "test: png; png | train: png; png"]),
    "a train or a split": (".", "car/1.jpg train/2.jpg", {}, "train", ["car: jpg | train: jpg", "0=car; 1=train"]),
    "caltech": (".", "Objects/ant/i_1.jpg Objects/bee/i_2.jpg Outlines/ant/a_1.mat Outlines/bee/a_2.mat", {}, "a_1.mat",
                ["0=ant; 1=bee", "jpg; jpg; mat; mat"]),
    "transcripts called labels": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,It is late.\n"}, "It is late.",
                                  ["It is late.", "0=It is late."]),
    "two label columns": ("l.csv", THREE, {"l.csv": "file,fine_label,coarse_label\n1.jpg,4,0\n2.jpg,5,0\n"},
                          "coarse_label: '0'",
                          ["4; 5", "0; 0"]),
    "two caption columns": ("l.csv", THREE, {"l.csv": "file,title,description\n1.jpg,a,b\n"}, "title: 'a'",
                            ["a", "b", "jpg+json"]),
    "unknown columns": ("l.csv", THREE, {"l.csv": "file,dx,sex\n1.jpg,nv,f\n"}, "dx: 'nv'", ["0=nv", "0=f",
                        "jpg+json"]),
    "a taxonomy": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,Animalia|Aves\n2.jpg,Animalia\n"}, "'Animalia|Aves'",
                   ["[0, 1]; [0]", "1=Animalia|Aves; 0=Animalia"]),
    "short phrases": ("l.csv", THREE, {"l.csv": "1.jpg,red shoes\n2.jpg,sunset\n"}, "red shoes",
                      ["0=red shoes; 1=sunset", "red shoes; sunset", "jpg+json; jpg+json"]),
    "planet": ("l.csv --label-column tags", THREE, {"l.csv": "image_name,tags\n1,haze primary\n2,primary\n"},
               "haze primary",
               ["[0, 1]; [1]", "0=haze primary; 1=primary"]),
    "boxes": ("l.csv", THREE, {"l.csv": "file,class,xmin\n1.jpg,cat,3\n1.jpg,dog,4\n"}, "line 3", ["[0, 1]",
              "0=cat; 1=dog"]),
    "quotation marks": ("l.tsv", THREE, {"l.tsv": 'file\ttext\n1.jpg\t"Who?"\n'}, "line 2", ['"Who?"', "Who?"]),
    "stray quotation marks": ("l.csv", THREE, {"l.csv": 'file,text\n1.jpg,"one\n2.jpg,5 inch"\n'}, "2.jpg",
                              ['"one; 5 inch"']),
    "scores": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,0.5\n"}, "'0.5'", ["0=0.5", "jpg+json"]),
    "windows text": ("l.csv", THREE, {"l.csv": "file,label\n1.jpg,thé\n".encode("cp1252")}, "th\\xe9", ["0=thé"]),
    "namesakes": ("l.csv", "a/1.jpg b/1.png", {"l.csv": "id,label\n1,x\n"}, "b/1.png", ["0=x", "0=x"]),
    "two lists": (".", THREE, {"a.csv": "file,label\n1.jpg,5\n2.jpg,6\n", "b.csv": "file,text\n1.jpg,hi\n"}, "b.csv",
                  ["5; 6", "hi", "jpg; jpg; jpg"]),
    "a list of a few": (".", "a/1.jpg a/2.jpg b/3.jpg", {"fixes.csv": "file,label\na/1.jpg,b\n"}, "fixes.csv",
                        ["0=b", "0=b", "0=a; 0=a; 1=b"]),
    "documents beside photos": ("d.jsonl", THREE, {"d.jsonl": lines({"id": 1, "text": "a"}, {"id": 9, "text": "b"})},
                                "id: 1",
                                ["a", "a; b"]),
    "a column for each class": ("l.csv", THREE, {"l.csv": "file,rust,scab\n1.jpg,0,1\n2.jpg,1,0\n"}, "rust: '0'",
                                ["1=scab; 0=rust", "0; 1", "1; 0", "jpg+json; jpg+json"]),
    "wheat": ("l.csv", THREE, {"l.csv": "file,width,source\n1.jpg,8,ethz\n"}, "ethz", ["0=ethz", "jpg+json"]),
    "partitions": ("eval_partition.txt", THREE, {"eval_partition.txt": "1.jpg 2\n"}, "'2'", ["2", "jpg+json"]),
    "credits": (".", "cat/1.jpg dog/2.jpg", {"c.csv": "file,author\ncat/1.jpg,ann\ndog/2.jpg,ann\n"}, "ann",
                ["0=ann; 0=ann", "jpg+json; jpg+json", "0=cat; 1=dog"]),
    "oxford pets": ("annotations/l.txt", "images/pug_1.jpg annotations/trimaps/pug_1.png",
                    {"annotations/l.txt": "pug_1 26\n"}, "images/pug_1.jpg", ["26", "26"]),
    "labels unlike the folders": (".", "train/a/1.jpg train/b/2.jpg val/3.jpg", {"val.csv": "file,label\n3.jpg,B\n"},
                                  "'B'", ["train: 1=a; 2=b | val: 0=B"]),
    "a second copy": (".", "train/a/1.jpg train/b/2.jpg val/a/3.jpg x/train/a/1.jpg x/train/b/2.jpg x/val/a/3.jpg", {},
                      "x/val/a/3.jpg", ["train: 0=a; 1=b | val: 0=a"]),
    "coco": (".", "train/1.jpg val/2.jpg", {f"notes/{kind}_{split}.json": coco([{"image_id": 7, **note}], [name])
             for kind, note in [("captions", {"caption": "hi"}), ("instances", {"bbox": []})]
             for split, name in [("train", "1.jpg"), ("val", "2.jpg")]}, "instances_val.json",
             ["train: hi | val: hi", "train: jpg+json | val: jpg+json", "train: jpg | val: jpg"]),
    "speech commands": (".", "no/a_x.wav no/b_x.wav up/a_x.wav up/b_x.wav", {"test.txt": "no/a_x.wav\nup/a_x.wav\n"},
                        "up/a_x.wav", ["test: no.wav+up.wav | train: no.wav+up.wav",
                        "test: 0=no; 1=up | train: 0=no; 1=up", "test: wav; wav | train: wav; wav"]),
}
# fmt: on


@pytest.mark.parametrize("name", CLEAR)
def test_a_dataset_is_read_as_it_was_downloaded(lay_out, name):
    command, files, texts, expected = CLEAR[name]
    lay_out(files, texts)
    assert pack(command) == 0
    assert result() == expected


@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("name", ["intel scenes", "yolo", "dog breeds", "hub image folder", "a wrapper", "reviews"])
def test_an_archive_reads_like_its_folder(lay_out, name, format):
    _, files, texts, expected = CLEAR[name]
    lay_out(files, texts)
    assert pack(shutil.make_archive("../download", format, "..", "in")) == 0
    assert result() == expected
    packed = [
        data
        for path in Path("../out").rglob("pack.json")
        for one in read(path.parent).values()
        for data in one.values()
    ]
    assert all(Path(name).read_bytes() in packed for name in files.split())
    assert len(list(Path("..").iterdir())) == 3


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_may_repeat_a_name_only_for_the_same_file(lay_out, capsys):
    lay_out("cat/1.jpg dog/2.jpg", {})
    path = shutil.make_archive("../download", "zip", ".")
    with zipfile.ZipFile(path, "a") as archive:
        archive.write("cat/1.jpg")
    assert pack(path) == 0 and result() == "0=cat; 1=dog"
    shutil.rmtree("../out")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("cat/1.jpg", b"another photo")
    assert pack(path) == 1 and "two different files named cat/1.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_source_gets_a_command_for_each_reading(lay_out, capsys, name):
    command, files, texts, shown, expected = AMBIGUOUS[name]
    lay_out(files, texts)
    assert pack(command) == 1
    message = capsys.readouterr().err
    assert shown in message and not Path("../out").exists()
    results = []
    for line in message.splitlines():
        if line.startswith("    fastshard pack"):
            assert main(shlex.split(line)[1:]) == 0
            results.append(result())
            shutil.rmtree("../out")
    assert results == expected


@pytest.mark.parametrize("name", ["a.parquet", "data/a.parquet", "en/train/a.arrow"])
def test_a_folder_of_tables_is_to_be_packed_first(tmp_path, name):
    make(tmp_path, {name: b"PAR1"})
    with pytest.raises(FileNotFoundError, match=f"fastshard pack {tmp_path} FOLDER"):
        list(fastshard.WebDataset(str(tmp_path), shardshuffle=False))


def test_a_dry_run_shows_the_first_samples_and_writes_nothing(lay_out, capsys):
    lay_out(THREE, {"l.csv": "file,label,text\n1.jpg,dog,A dog.\n2.jpg,cat,A cat.\ngone.jpg,cat,\n"})
    assert pack("l.csv --dry-run") == 0
    shown = capsys.readouterr().out
    assert "cls: 1 (dog)\n    txt: A dog." in shown and "gone.jpg" in shown and not Path("../out").exists()
    assert pack("l.csv") == 0
    assert shown.partition("1 would")[0] in capsys.readouterr().out


def test_a_list_whose_files_are_elsewhere_is_not_taken_for_documents(lay_out, capsys):
    lay_out("x/1.jpg", {"l.jsonl": lines({"image": "1.jpg", "text": "hi"})})
    shutil.make_archive("../photos", "zip", ".", "x")
    shutil.rmtree("x")
    assert pack("l.jsonl") == 1
    question, *rest = capsys.readouterr().err.splitlines()
    assert "--root" in question and not any("--root" in line for line in rest)
    assert pack("l.jsonl --root ../photos.zip") == 0 and list(read("../out")["x/1"]) == ["jpg", "txt"]


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ('{"images": ["1.jpg", "2.jpg", "3.jpg"], "labels": [1, 1]}', 1, "2 entries of 'labels'"),
        ('{"images": ["1.jpg"], "tags": ["a", "b"]}', 0, "not packed: 'tags'"),
        (coco([{"image_id": "x", "caption": "a"}]), 1, "such as 'x'"),
        (coco([{"image_id": 7, "caption": "a"}, {"image_id": 1, "caption": "b"}]), 0, "1 of the annotations"),
    ],
)
def test_no_array_of_a_json_file_is_dropped_in_silence(lay_out, capsys, text, status, said):
    lay_out(THREE, {"l.json": text})
    assert pack("l.json") == status and said in "".join(capsys.readouterr())


def test_a_label_outside_the_given_classes_is_refused(lay_out, capsys):
    lay_out(THREE, {"l.csv": "file,label\n1.jpg,ant\n2.jpg,eel\n", "c.json": '["ant"]'})
    assert pack("l.csv --classes c.json") == 1 and "line 3 has the label 'eel'" in capsys.readouterr().err
